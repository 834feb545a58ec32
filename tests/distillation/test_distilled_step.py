"""A step of distillation is the paper's, and TRL's, however it is computed."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from support.distilling import ROWS, distiller, our_step, plain_step, tiny_teacher, trls_trainer
from support.models import tiny_model
from support.oracle import balancing_loss, gap
from support.processes import values
from support.runs import ForwardWatcher, GradientWatcher, history
from support.text import token_rows, tokenizer

slow = pytest.mark.slow


def assert_same(found, expected):
    assert found[:2] == pytest.approx(expected[:2], rel=1e-5)
    assert gap(found[2], expected[2]) < 1e-5


def assert_exact(student, teacher, rows=ROWS, beta=0.3, temperature=1.7, **options):
    found = our_step(student, teacher, rows, beta=beta, temperature=temperature, **options)
    assert_same(found, plain_step(student, teacher, rows, beta, temperature))


def with_lora(model, *targets):
    torch.manual_seed(2)
    return get_peft_model(model, LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False)).eval()


@pytest.mark.parametrize(
    ("beta", "layout", "budget"),
    [(0, "tree", None), (1, "tree", 30), (0.3, "tree", 1), (0.5, "packed", 50), (1, "padded", 60)],
)
def test_a_step_is_the_papers_under_any_split(beta, layout, budget):
    assert_exact(tiny_model(), tiny_teacher(), beta=beta, layout=layout, max_tokens_per_micro_batch=budget)


@pytest.mark.parametrize(
    ("student", "teacher"),
    [
        ("gemma2", "phi"),  # a soft cap, and a bias
        ("phi", "gemma2"),
        ("qwen3", "bloom"),  # tied weights, and a teacher that must be padded
        pytest.param("bloom", "granite", marks=slow),
        pytest.param("cohere", "mixtral", marks=slow),
        pytest.param("gpt2", "mamba", marks=slow),
    ],
)
def test_each_model_keeps_its_own_head_and_layout(student, teacher):
    models = tiny_model(student), tiny_teacher(teacher)
    for head in (it.get_output_embeddings() for it in models):
        if head.bias is not None:
            torch.nn.init.normal_(head.bias)
    assert_exact(*models, max_tokens_per_micro_batch=60)


def test_heads_with_adapters_are_called_as_modules_in_chunks(monkeypatch):
    monkeypatch.setattr("truestep.scoring.divergence_head._BYTES_ON_A_CPU", 16 * 400 * 7)
    assert_exact(with_lora(tiny_model(), "q_proj", "lm_head"), with_lora(tiny_teacher(), "lm_head"))


def test_a_linear_head_adds_up_its_chunks_and_blocks(monkeypatch):
    monkeypatch.setattr("truestep.scoring.divergence_head._BYTES_ON_A_CPU", 4 * 400 * 7)
    monkeypatch.setattr("truestep.scoring.linear_divergence._LOGITS_IN_A_CPU_CACHE", 400 * 3)
    assert_exact(tiny_model("phi"), with_lora(tiny_teacher(), "lm_head"))


@slow
def test_logits_that_a_hook_changes_are_those_that_are_compared():
    def shifted(_, __, output):
        output.logits = output.logits + torch.arange(400) / 100
        return output

    student, teacher = tiny_model(), tiny_teacher()
    teacher.register_forward_hook(shifted)
    assert_exact(student, teacher)
    assert_exact(teacher, student, overwrite_output_dir=True)


def test_a_teacher_whose_rope_follows_the_length_is_not_shared_between_sequences():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    teacher = tiny_teacher(rope_parameters=rope, max_position_embeddings=8)
    rows = [{"input_ids": (ids := list(range(5, 5 + length))), "labels": ids} for length in (12, 20, 30)]
    assert_exact(tiny_model(), teacher, rows)


def test_rows_that_fork_or_repeat_count_each_time_under_their_weights():
    texts = [[5, 6, 7, 8], [5, 6, 7, 9, 10], [5, 6, 7, 8], [5, 6, 11]]
    rows = [{"input_ids": it, "labels": it, "w": weight} for it, weight in zip(texts, (1, 2.5, 0.5, 3), strict=True)]
    assert_exact(tiny_model(), tiny_teacher(), rows, weight_column="w")


@pytest.mark.parametrize("sizes", [(400, 448), (448, 400)])
def test_embeddings_padded_to_other_sizes_are_compared_over_their_common_rows(sizes, said):
    tiny_teacher(vocab_size=sizes[1]).save_pretrained("teacher")
    tokenizer().save_pretrained("teacher")
    student = tiny_model("phi", vocab_size=sizes[0])
    assert_same(our_step(student, "teacher"), plain_step(student, tiny_teacher(vocab_size=sizes[1])))
    assert "over the first 400" in said()


def test_the_teachers_dropout_is_off_and_it_is_left_as_it_came():
    teacher = tiny_teacher("gpt2", resid_pdrop=0.5, attn_pdrop=0.5)
    expected, before = plain_step(tiny_model(), teacher), copy.deepcopy(teacher.state_dict())
    (run := distiller(teacher=teacher.train(), global_batch_size=9)).train()
    assert history(run) == pytest.approx([expected[0]], rel=1e-5)
    assert teacher.training
    assert all(it.requires_grad and it.grad is None for it in teacher.parameters())
    assert all(torch.equal(it, before[name]) for name, it in teacher.state_dict().items())


@slow
def test_the_students_dropout_is_on_unless_it_is_disabled():
    student = tiny_model("gpt2", resid_pdrop=0.5)
    assert_exact(student, tiny_teacher(), disable_dropout=True)
    found = our_step(student, tiny_teacher(), overwrite_output_dir=True)
    assert gap(found[2], plain_step(student, tiny_teacher())[2]) > 0.1


@slow
def test_activation_checkpointing_changes_nothing():
    assert_exact(with_lora(tiny_model(), "q_proj", "down_proj"), tiny_teacher(), gradient_checkpointing=True)


@slow
def test_a_student_with_experts_adds_its_router_loss_only_if_asked():
    student = tiny_model("mixtral")
    assert_exact(student, tiny_teacher(), max_tokens_per_micro_batch=40)
    found = our_step(student, tiny_teacher(), router_aux_loss_coef=0.5, overwrite_output_dir=True)
    balancing = balancing_loss(student, [it["input_ids"] for it in ROWS]).item()
    assert found[0] == pytest.approx(plain_step(student, tiny_teacher())[0] + balancing, rel=1e-5)


@pytest.mark.parametrize("fsdp", [False, True], ids=["ddp", "fsdp"])
def test_two_processes_take_the_papers_steps_also_where_one_has_no_row(fsdp, model_folder):
    student, rows = tiny_model("qwen3", seed=3), token_rows("sft", 8)

    def gradients(_):
        watcher = GradientWatcher()
        settings = {"global_batch_size": 7, "max_tokens_per_micro_batch": 30, "learning_rate": 0, "beta": 0.5}
        run = distiller(student, model_folder, rows, callbacks=[watcher], fsdp=fsdp, **settings)
        run.train()
        is_sharded = all(hasattr(it, "full_tensor") for it in run.teacher_models[None].parameters())
        steps = list(zip(history(run), history(run, "entropy"), watcher.gradients, strict=True))
        return steps, run.evaluate(rows[:3])["eval_loss"], is_sharded

    expected = [plain_step(student, tiny_model(), it, 0.5) for it in (rows[:7], rows[7:], rows[:3])]
    for steps, eval_loss, is_sharded in values(2, gradients):
        assert_same(steps[0], expected[0])
        assert_same(steps[1], expected[1])
        assert (eval_loss, is_sharded) == (pytest.approx(expected[2][0], rel=1e-5), fsdp)


@pytest.mark.parametrize(
    ("which", "beta", "temperature"),
    [
        ("stable", 1.0, 1.0),
        ("stable", 0.3, 2.0),
        pytest.param("stable", 0.0, 0.7, marks=slow),
        pytest.param("gkd", 0.5, 1.0, marks=slow),  # whose temperature is only for sampling
    ],
)
def test_steps_are_trls(which, beta, temperature):
    settings = {"per_device_train_batch_size": 4, "beta": beta, "temperature": temperature}
    runs = [
        distiller(rows=ROWS[:8], **settings),
        trls_trainer(which, tiny_model(), tiny_teacher(), ROWS[:8], **settings),
    ]
    watchers = [GradientWatcher() for _ in runs]
    for run, watcher in zip(runs, watchers, strict=True):
        run.add_callback(watcher)
        run.train()
    for name in ("loss", "entropy") if which == "stable" else ("loss",):
        assert history(runs[0], name) == pytest.approx(history(runs[1], name), rel=1e-5)
    assert max(gap(*pair) for pair in zip(*(it.gradients for it in watchers), strict=True)) < 1e-5


@pytest.mark.parametrize(("teacher", "passes"), [("llama", [30 + 4 * 2]), ("bloom", [30 + 2] * 4)])
def test_the_teacher_reads_a_shared_prompt_once_or_else_in_passes_no_larger_than_the_students(teacher, passes):
    rows = [{"input_ids": [*range(10, 40), 50 + n, 5, 6], "labels": [-100] * 30 + [50 + n, 5, 6]} for n in range(4)]
    run, sizes = distiller(teacher=tiny_teacher(teacher), rows=rows), []
    forwards = ForwardWatcher(run.model)
    run.teacher_models[None].register_forward_pre_hook(
        lambda _, __, inputs: sizes.append((inputs["input_ids"].numel(), torch.is_grad_enabled())), with_kwargs=True
    )
    run.train()
    assert (forwards.sizes, sizes[-len(passes) :]) == ([30 + 4 * 2], [(it, False) for it in passes])


@slow
def test_a_sharded_teacher_may_make_more_passes_on_one_rank_also_under_fp16():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    teacher = tiny_teacher(rope_parameters=rope, max_position_embeddings=12)
    rows = [{"input_ids": (ids := list(range(5 + n, 5 + 2 * n))), "labels": ids} for n in (30, 4, 5, 6, 13, 14, 7)]
    for found in values(2, lambda _: our_step(tiny_model("qwen3"), teacher, rows, fsdp=True, fp16=True)):
        assert gap(found[2], plain_step(tiny_model("qwen3"), teacher, rows)[2]) < 1e-2
