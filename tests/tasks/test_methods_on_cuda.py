"""Each method's gradient on a GPU, beside its gradient on the CPU, which other tests hold against the oracles."""

import pytest
import torch

from support import distilling, kto, rewards
from support.models import tiny_model
from support.oracle import gap
from support.runs import first_step
from support.text import token_rows

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]


def of_kto(**options):
    models = {"model": tiny_model(head_dim=16), "ref_model": kto.worse_reference()}
    return kto.trained(kto.labelled_rows(8), global_batch_size=8, **models, **options)[1][0]


def of_rankings(**options):
    return rewards.one_step(rewards.rankings(6), rewards.classifier(head_dim=16), **options)[1]


def of_distillation(beta):
    def gradient(**options):
        return distilling.our_step(tiny_model(head_dim=16), distilling.tiny_teacher(head_dim=16), beta=beta, **options)[
            2
        ]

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
    "reverse KL": of_distillation(1.0),
    "JSD": of_distillation(0.5),
    "images": of_image_pairs,
    **{family: of_a_hybrid(family) for family in ("qwen3_5_text", "lfm2", "nemotron_h")},
}


@pytest.mark.parametrize("case", GRADIENTS)
def test_a_gpu_gives_the_gradient_of_the_cpu(case, said, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # convolutions use it unasked
    expected, rounded = (GRADIENTS[case](bf16=it, overwrite_output_dir=True) for it in (False, True))
    in_fp32, in_bf16 = (GRADIENTS[case](bf16=it, overwrite_output_dir=True, use_cpu=False) for it in (False, True))
    assert gap(in_fp32, expected) < 1e-4
    assert gap(in_bf16, expected) < 2 * gap(rounded, expected)
    assert "not tree" not in said()
