"""Which teachers are taken, how one is held, and what a run keeps of it."""

import copy
import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from support.distilling import ROWS, distiller, our_step, plain_step, tiny_teacher
from support.models import tiny_model
from support.oracle import flat_weights, gap
from support.processes import values
from support.runs import GradientWatcher, StopAt, history
from support.saving import gemma3, qwen3_5
from support.text import tokenizer
from truestep import InputError
from truestep.cli.main import main
from truestep.distributed.base import ALONE
from truestep.models.modes import overriding
from truestep.models.precision import is_coarse
from truestep.tasks.teaching.teacher import fingerprint_of

slow = pytest.mark.slow


def saved(model=None, its_tokenizer=None, folder="teacher", *, with_weights=True):
    (model or tiny_teacher()).save_pretrained(folder)
    (its_tokenizer or tokenizer()).save_pretrained(folder)
    if not with_weights:
        Path(folder, "model.safetensors").unlink()
    return folder


def with_two_tokens_swapped():
    backend = tokenizer().backend_tokenizer
    described = json.loads(backend.to_str())
    ids = described["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    return PreTrainedTokenizerFast(tokenizer_object=type(backend).from_str(json.dumps(described)))


def with_added(token):
    (extended := tokenizer()).add_tokens([token])
    return extended


def test_another_vocabulary_of_the_same_size_is_refused_before_any_weights_are_read():
    student = saved(tiny_model(), folder="student", with_weights=False)
    teacher = saved(its_tokenizer=with_two_tokens_swapped(), with_weights=False)
    with pytest.raises(InputError, match=r"teacher_model 'teacher' has another vocabulary: 2 of .* 'b' to the teacher"):
        distiller(student, teacher)


def test_a_loaded_teacher_is_checked_by_the_tokenizer_that_it_came_with_or_else_by_size():
    loaded = AutoModelForCausalLM.from_pretrained(saved(its_tokenizer=with_two_tokens_swapped()))
    with pytest.raises(InputError, match="2 of the ids differ"):
        distiller(teacher=loaded)
    with pytest.raises(InputError, match="another vocabulary: 448 tokens, where the student has 400"):
        distiller(teacher=tiny_teacher(vocab_size=448))


def test_a_token_that_only_one_has_added_is_named_and_two_under_one_id_are_refused(said):
    teacher = saved(its_tokenizer=with_added("<think>"))
    distiller(teacher=teacher)
    assert "Only the teacher's tokenizer has '<think>'" in said()
    with pytest.raises(InputError, match="'<think>' to the teacher and '<pad>' to the student"):
        distiller(teacher=teacher, processing_class=with_added("<pad>"))


def test_a_row_that_does_not_fit_the_teacher_is_named():
    with pytest.raises(InputError, match=r"row 1 .*: 14 tokens do not fit the 12 positions of the teacher_model"):
        distiller(teacher=tiny_teacher("gpt2", n_positions=12))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"teacher": {"math": "teacher"}}, "mapping as teacher_model is not supported.*teacher_id"),
        ({"teacher_model_name_or_path": {"math": "a"}}, "mapping as teacher_model_name_or_path is not supported"),
        ({"teacher_model_name_or_path": "./nowhere"}, "teacher_model: there is no folder"),
        ({"teacher_model_init_kwargs": {"dtype": "bfloat16"}}, "teacher_model_init_kwargs is set, but .* loaded"),
        ({"teacher_model_revision": "v2"}, "teacher_model_revision is set, but .* loaded"),
        ({"teacher_model_revision": "v2", "teacher_model_init_kwargs": {"revision": "v3"}}, "another revision"),
        ({"teacher": "teacher", "output_dir": "teacher"}, "output_dir is the folder of teacher_model"),
    ],
)
def test_mistakes_about_the_teacher_are_refused_by_name(options, message):
    saved(with_weights=False)
    with pytest.raises(InputError, match=message):
        distiller(**options)


def test_a_teacher_whose_virtual_tokens_would_shift_its_logits_is_refused():
    teacher = get_peft_model(tiny_teacher(), PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"))
    with pytest.raises(InputError, match="teacher_model has an adapter that adds virtual tokens"):
        distiller(teacher=teacher)


@slow
@pytest.mark.parametrize("make", [gemma3, qwen3_5])
def test_a_teacher_that_can_see_teaches_on_text(make):
    folder = saved(teacher := make().eval())
    assert gap(our_step(tiny_model(), folder)[2], plain_step(tiny_model(), teacher)[2]) < 1e-5


def test_a_teacher_may_share_only_frozen_weights():
    model = tiny_model()
    for more in ({}, {"peft_config": LoraConfig(target_modules=["q_proj"])}):
        with pytest.raises(InputError, match="shares trained weights"):
            distiller(model, model, **more)
    student, teacher = tiny_model(), tiny_model(seed=1)
    student.model.layers[0] = teacher.model.layers[0].requires_grad_(False)
    expected = plain_step(student, teacher)
    run = distiller(student, teacher, callbacks=[watcher := GradientWatcher()], global_batch_size=9)
    run.train()
    assert gap(watcher.gradients[0], expected[2]) < 1e-5
    student.requires_grad_(True)
    with pytest.raises(InputError, match="shares trained weights"):
        run.train()


def test_under_bf16_a_teacher_given_by_name_is_held_in_it_unless_it_has_a_dtype():
    def dtypes(run):
        return {it.dtype for it in run.teacher_models[None].parameters()}

    run = distiller(teacher=saved(), bf16=True, global_batch_size=9, callbacks=[watcher := GradientWatcher()])
    assert [it["same"] for it in run.verify()] == [True] * 4
    run.train()
    loss, _, gradient = plain_step(tiny_model(), tiny_teacher())
    assert dtypes(run) == {torch.bfloat16}
    assert history(run) == pytest.approx([loss], rel=1e-2)
    assert 1e-4 < gap(watcher.gradients[0], gradient) < 5e-2
    assert dtypes(distiller(teacher="teacher", bf16=True, teacher_model_init_kwargs={"dtype": "float32"})) == {
        torch.float32
    }


@slow
def test_a_teacher_that_was_loaded_in_bf16_gives_nearly_the_step():
    assert gap(our_step(tiny_model(), tiny_teacher().bfloat16())[2], plain_step(tiny_model(), tiny_teacher())[2]) < 5e-2


@pytest.mark.parametrize("weight", [1e-5, pytest.param(1, marks=slow), pytest.param(3e4, marks=slow)])
def test_under_fp16_the_loss_scale_keeps_the_heads_gradient_in_range(weight):
    rows = [it | {"w": weight} for it in ROWS[:3]]
    found = our_step(tiny_model(), tiny_teacher(), rows, fp16=True, weight_column="w")
    assert gap(found[2], plain_step(tiny_model(), tiny_teacher(), rows)[2]) < 1e-2


@pytest.mark.parametrize(
    "family", ["llama", *(pytest.param(it, marks=slow) for it in ("phi", "qwen3", "mixtral", "mamba", "gpt2"))]
)
def test_in_fp32_a_teacher_that_is_stored_in_bf16_takes_less_memory_for_the_same_step(family):
    def step(**options):
        options |= {"global_batch_size": 9, "callbacks": [watcher := GradientWatcher()], "overwrite_output_dir": True}
        (run := distiller(teacher="teacher", **options)).train()
        teacher = run.teacher_models[None]
        assert not is_coarse(teacher)  # or the probe would let more pass
        identity = fingerprint_of(teacher, ALONE)
        return sum(it.nbytes for it in teacher.parameters()), (history(run), watcher.gradients[0].tolist(), identity)

    saved(tiny_teacher(family).bfloat16())
    (size, found), (whole_size, expected) = step(), step(teacher_model_init_kwargs={"dtype": "float32"})
    assert found == expected
    assert size < whole_size or family == "gpt2"  # which has no `Linear`


def test_the_identity_sees_a_weight_that_is_negated_doubled_or_reordered_but_not_tf32():
    def after(change):
        weight = (teacher := tiny_teacher()).lm_head.weight
        weight.data[:32] = change(weight.data[:32])
        return fingerprint_of(teacher, ALONE)

    found = list(map(after, (torch.clone, torch.neg, lambda it: 2 * it, torch.flipud)))
    assert len(set(found)) == 4
    with overriding([(torch.backends.cuda.matmul, "fp32_precision", "tf32")]):
        assert after(torch.clone) == found[0]


@slow
def test_a_sharded_teacher_in_bf16_and_of_another_layout_verifies_and_trains():
    folder = saved(tiny_teacher("bloom"))

    def gradient(_):
        watcher = GradientWatcher()
        options = {"fsdp": True, "bf16": True, "global_batch_size": 9, "max_tokens_per_micro_batch": 40}
        run = distiller(teacher=folder, callbacks=[watcher], gradient_checkpointing=True, **options)
        verdicts = [it["same"] for it in run.verify()]
        run.train()
        return verdicts, watcher.gradients[0]

    for verdicts, found in values(2, gradient):
        assert verdicts == [True] * 4
        assert gap(found, plain_step(tiny_model(), tiny_teacher("bloom"))[2]) < 5e-2


def test_a_run_resumes_bit_for_bit_but_not_with_another_teacher():
    settings = {"global_batch_size": 4, "num_train_epochs": 2, "train_sampling_strategy": "random"}
    settings |= {"optim": "adamw_torch", "learning_rate": 1e-3, "beta": 0.5}
    (whole := distiller(**settings)).train()
    saving = {"save_strategy": "steps", "save_steps": 2, "overwrite_output_dir": True}
    distiller(callbacks=[StopAt(2)], **saving, **settings).train()

    other = tiny_teacher()
    other.lm_head.weight.data[-1, -1] += 1
    with pytest.raises(InputError, match=r"The teacher has changed .* add 'teacher' to allow_changed"):
        distiller(teacher=other, **settings).train(resume_from_checkpoint=True)
    (resumed := distiller(teacher=saved(), **settings)).train(resume_from_checkpoint=True)  # the same, by name
    assert torch.equal(flat_weights(resumed.model), flat_weights(whole.model))
    assert history(resumed) == history(whole)
    assert distiller(teacher=other, allow_changed=["teacher"], **settings).train(True).global_step == 6


@slow
def test_a_run_goes_on_with_its_teacher_sharded_and_in_bf16():
    settings = {
        "teacher": saved(tiny_teacher("qwen3", vocab_size=401)),
        "global_batch_size": 4,
        "save_strategy": "steps",
    }
    distiller(callbacks=[StopAt(1)], save_steps=1, **settings).train()
    assert values(2, lambda _: distiller(fsdp=True, bf16=True, **settings).train(True).global_step) == [3, 3]


def test_the_folder_has_the_student_and_nothing_of_the_teacher_or_its_secrets(model_folder):
    secret = "hf_" + "q7Zx" * 8
    options = {"teacher_model_name_or_path": saved(), "teacher_model_init_kwargs": {"token": secret}}
    lora = LoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    run = distiller(model_folder, peft_config=lora, save_strategy="epoch", learning_rate=1, **options)
    run.train()
    run.save_model()
    assert main(["merge", "--model", "out", "--output_dir", "merged"]) == 0

    ids, merged = torch.tensor([ROWS[0]["input_ids"]]), AutoModelForCausalLM.from_pretrained("merged")
    assert (
        gap(merged(ids).logits, run.model.eval()(ids).logits) < 1e-5 < gap(merged(ids).logits, tiny_model()(ids).logits)
    )
    contents = b"".join(it.read_bytes() for it in Path("out").rglob("*") if it.is_file())
    assert secret.encode() not in contents
    assert tiny_teacher().lm_head.weight[0].detach().numpy().tobytes() not in contents
    assert json.loads(Path("out/run.json").read_bytes())["teacher"]["name"] == "teacher"


@slow
def test_a_hook_that_is_put_on_the_teacher_later_counts():
    teacher = tiny_teacher()
    run = distiller(teacher=teacher, global_batch_size=9)

    def sharpened(_, __, output):
        output.logits = output.logits * output.logits.abs()
        return output

    teacher.register_forward_hook(sharpened)
    run.train()
    assert history(run) == pytest.approx([plain_step(tiny_model(), copy.deepcopy(teacher))[0]], rel=1e-5)


def test_the_plan_for_memory_counts_the_teachers_pass(monkeypatch):
    monkeypatch.setattr("truestep.engine.footprint.free_bytes", lambda _: 12 * 10**6)

    def room(teacher):
        distiller(teacher=teacher, rows=ROWS * 8, per_device_train_batch_size=72, overwrite_output_dir=True).train()
        return json.loads(Path("out/run.json").read_bytes())["memory"]["room"]

    assert 2 * room(tiny_teacher(intermediate_size=8192, num_hidden_layers=1)) < room(tiny_teacher())
