"""Each method's gradient on a GPU, beside its gradient on the CPU, which other tests hold against the oracles."""

import pytest
import torch

from support import distilling, kto, policy, rewards
from support.cuda import needs_cuda
from support.models import tiny_model
from support.oracle import gap
from support.runs import GradientWatcher, first_step
from support.text import token_rows
from truestep.rollout.sampler import PolicySampler

pytestmark = [pytest.mark.cuda, needs_cuda]


def of_kto(**options):
    models = {"model": tiny_model(head_dim=16), "ref_model": kto.worse_reference()}
    return kto.trained(kto.labelled_rows(8), global_batch_size=8, **models, **options)[1][0]


def of_rankings(**options):
    return rewards.one_step(rewards.rankings(6), rewards.classifier(head_dim=16), **options)[1]


def of_distillation(**settings):
    def gradient(**options):
        models = tiny_model(head_dim=16), distilling.tiny_teacher(head_dim=16)
        return distilling.our_step(*models, **settings, **options)[2]

    return gradient


def of_a_policy(method, **settings):
    """The second step's, on samples that are a step old and by then with a KL from the reference."""

    def gradient(**options):
        options |= {"num_iterations": 2, "beta": 0.5, "temperature": 0.8, "epsilon": 0.9}  # no ratio is near the clip
        options |= {"learning_rate": 0.005, "callbacks": [watcher := GradientWatcher()]}
        policy.build(method, model=policy.policy(head_dim=16), **settings, **options).train()
        return watcher.gradients[1]

    return gradient


def of_image_pairs(**options):
    images = pytest.importorskip("support.images", reason="needs Pillow")
    model, processor = images.seeing("idefics3")
    return first_step("dpo", images.image_rows("chat pair"), model, processing_class=processor, **options)[1]


def of_a_hybrid(family):
    return lambda **options: first_step("dpo", token_rows("dpo", 6), tiny_model(family), **options)[1]


GRADIENTS = {
    "kto": of_kto,
    "reward": of_rankings,
    "reverse KL": of_distillation(beta=1.0),
    "JSD": of_distillation(beta=0.5),
    "on-policy distillation": of_distillation(rows=policy.ROWS[:6], max_completion_length=12, top_p=0.9),
    "GRPO": of_a_policy("GRPO", entropy_coef=0.1, top_p=0.9),
    "GSPO": of_a_policy("GRPO", importance_sampling_level="sequence", loss_type="grpo"),
    "RLOO": of_a_policy("RLOO"),
    "images": of_image_pairs,
    **{family: of_a_hybrid(family) for family in ("qwen3_5_text", "lfm2", "nemotron_h")},
}


@pytest.fixture
def _with_the_first_samples(monkeypatch):
    """Have every run sample, and train on the first run's tokens, since rounding may flip a draw."""
    sample, first = PolicySampler.sample, []

    def replayed(self, *given, **named):
        own = sample(self, *given, **named)
        assert self.findings["way"] == "shared keys"
        first[:] = first or own
        return [it if it.ids.tolist() == its.ids.tolist() else its for it, its in zip(own, first, strict=True)]

    monkeypatch.setattr(PolicySampler, "sample", replayed)


@pytest.mark.usefixtures("_with_the_first_samples")
@pytest.mark.parametrize("case", GRADIENTS)
def test_a_gpu_gives_the_gradient_of_the_cpu(case, said, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # convolutions use it unasked
    expected, rounded = (GRADIENTS[case](bf16=it, overwrite_output_dir=True) for it in (False, True))
    in_fp32, in_bf16 = (GRADIENTS[case](bf16=it, overwrite_output_dir=True, use_cpu=False) for it in (False, True))
    assert gap(in_fp32, expected) < 1e-4
    assert gap(in_bf16, expected) < 2 * gap(rounded, expected)
    assert "not tree" not in said()
