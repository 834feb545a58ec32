"""Under FSDP2, a rank reads only its rows of a model that is given by name, and hashes only its share."""

import copy
import json
import math
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch import distributed
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, LlamaConfig

from support.memory import peak_growth
from support.models import tiny_model
from support.oracle import flat_weights, gap
from support.processes import outcomes, values
from support.runs import history, trainer
from support.tasks import pad
from support.text import token_rows
from truestep.checkpoint.weights import read_weights
from truestep.distributed.base import Processes
from truestep.distributed.launch import Launch
from truestep.models.deferred import blocks_of, deferred_file, is_deferred, read
from truestep.models.loading import ModelSource
from truestep.parallel.placing import place
from truestep.tasks.sequences.probing import Prober
from truestep.trainers import resuming


@pytest.fixture
def unprobed(monkeypatch):
    """The probe's passes take most of the time on several processes."""
    monkeypatch.setattr(Prober, "probed", lambda _, model, **__: Mock(model=model, own_loss=None))


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def without(name):
    weights = load_file("base/model.safetensors")
    save_file({key: it.clone() for key, it in weights.items() if key != name}, "base/model.safetensors")


def stored_adapter():
    config = LoraConfig(r=2, init_lora_weights=False, modules_to_save=["lm_head"], trainable_token_indices=[5])
    get_peft_model(AutoModelForCausalLM.from_pretrained("base"), config).save_pretrained("adapter")
    return {"model": "adapter"}


def new_tokens():
    Path("chat.jinja").write_text("{% for m in messages %}<|new|>{{ m.content }}<|end|>{% endfor %}")
    return {"chat_template_path": "chat.jinja"}


CASES = {
    "tied": ("qwen3", dict),
    "experts": ("mixtral", dict),
    "a missing weight": ("phi", lambda: without("lm_head.weight") or {}),
    "dora": ("llama", lambda: {"peft_config": LoraConfig(r=2, use_dora=True, modules_to_save=["norm"])}),
    "a stored adapter": ("llama", stored_adapter),
    "new tokens": ("gemma2", new_tokens),
    "new tokens, lora": ("llama", lambda: new_tokens() | {"peft_config": LoraConfig(r=2)}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_three_ranks_load_and_train_the_model_of_one_process(case, said):
    family, prepare = CASES[case]
    model = tiny_model(family).bfloat16()
    model.generation_config.max_new_tokens = 17
    model.save_pretrained("base", max_shard_size="1GB" if case == "a missing weight" else "20KB")
    options = {"model": "base", "global_batch_size": 3, "max_steps": 1, "data_collator": pad} | prepare()

    def train(_, **more):
        run = trainer("sft", token_rows("sft", 6), **copy.deepcopy(options), **more)
        start, buffers = flat_weights(run.model), [it.tolist() for it in run.model.buffers()]
        run.train()
        facts = buffers, run.model.generation_config.to_dict(), [name for name, _ in run.model.named_parameters()]
        return start, flat_weights(run.model) - start, facts, said()

    (start, update, facts, messages), *_ = values(3, lambda rank: train(rank, fsdp=True))
    expected = train(0, overwrite_output_dir=True)
    assert torch.equal(start, expected[0])
    assert gap(update, expected[1]) < 1e-4
    assert (facts, facts[1]["max_new_tokens"]) == (expected[2], 17)
    assert "loaded whole" not in messages


@pytest.mark.usefixtures("unprobed")
@pytest.mark.parametrize("cause", ["pickled", "pissa", "an error"])
def test_a_model_that_cannot_be_read_by_shard_is_loaded_whole_and_one_line_says_so(cause, monkeypatch):
    (model := tiny_model()).save_pretrained("base")
    config = LoraConfig(r=2, target_modules="all-linear", init_lora_weights="pissa" if cause == "pissa" else True)
    if cause == "pickled":
        Path("base/model.safetensors").unlink()
        torch.save(model.state_dict(), "base/pytorch_model.bin")
    if cause == "an error":  # a family that does with its weights what only an ordinary tensor can
        tie = type(model).tie_weights

        def changed(self, missing_keys=None, **options):
            if missing_keys is not None:
                self.model.norm.weight.tolist()
            tie(self, missing_keys, **options)

        monkeypatch.setattr(type(model), "tie_weights", changed)

    def build(_, **more):
        return flat_weights(trainer("sft", None, "base", peft_config=copy.deepcopy(config), **more).model)

    main, _ = outcomes(2, lambda rank: build(rank, fsdp=True))
    assert main.stderr.count("first loaded whole into each process's memory") == 1
    assert torch.equal(main.value, build(0))


def test_ranks_whose_files_differ_are_refused():
    for rank in range(2):
        tiny_model(seed=rank).save_pretrained(f"base-{rank}")
    for it in outcomes(2, lambda rank: trainer("sft", None, f"base-{rank}", fsdp=True) and None):
        assert "different models: the start of model.embed_tokens.weight" in str(it.error)


@on_linux
@pytest.mark.usefixtures("unprobed")
@pytest.mark.parametrize("family", ["llama", pytest.param("mixtral", marks=pytest.mark.slow)])
def test_a_ranks_peak_on_four_processes_is_its_shards(family):
    """Through all that loads a model: the policy with a reference by name, a checkpoint, and the first policy again."""
    sizes = {"hidden_size": 256, "intermediate_size": 4096 if family == "llama" else 1024, "num_hidden_layers": 8}
    (model := tiny_model(family, router_aux_loss_coef=0.0, **sizes)).save_pretrained("base")
    tiny_model(family).save_pretrained("tiny")
    whole = 4 * model.num_parameters()

    def peaks(_):
        trainer("sft", None, "tiny", fsdp=True)  # libraries take their own memory
        run, two_models = peak_growth(lambda: trainer("dpo", None, "base", ref_model="base", fsdp=True))
        resumed = peak_growth(lambda: read_weights(run.model, Path("base")))[1]
        first_policy = trainer("dpo", None, "base", fsdp=True)._task.reference.model
        return two_models / 2, resumed, peak_growth(first_policy._fetched)[1]

    assert max(map(max, values(4, peaks))) < whole * (1 / 4 + 1 / 8)


def write_hollow_model(config, folder):
    """Safetensors files of zeros that take no room on the disk, one a layer."""
    with torch.device("meta"):
        shapes = {name: it.shape for name, it in AutoModelForCausalLM.from_config(config).state_dict().items()}
    config.save_pretrained(folder)
    files = {name: f"model-{'-'.join(name.split('.')[:3])}.safetensors" for name in shapes}
    for file in set(files.values()):
        header, end = {}, 0
        for name in (name for name in shapes if files[name] == file):
            offsets = [end, end := end + 2 * math.prod(shapes[name])]
            header[name] = {"dtype": "BF16", "shape": shapes[name], "data_offsets": offsets}
        text = json.dumps(header).encode().ljust(4088)
        with Path(folder, file).open("wb") as out:
            out.write(len(text).to_bytes(8, "little") + text)
            out.truncate(4096 + end)
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


class Plan(TorchDispatchMode):
    """Counts what would be read into the shards, in place of reading it, and leaves their memory untouched."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.copy_.default and is_deferred(args[1]):
            self.elements += args[1].numel()
            return args[0]
        func = torch.ops.aten.new_empty.default if func is torch.ops.aten.new_zeros.default else func
        return func(*args, **kwargs or {})


@on_linux
def test_a_rank_of_64_holds_a_64th_of_llama_70b(monkeypatch):
    monkeypatch.setattr(FSDPParamGroup, "unshard", lambda *_, **__: None)  # or the first pass gathers 8 GB here
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    write_hollow_model(LlamaConfig(num_attention_heads=64, num_key_value_heads=8, **sizes), "70b")

    def load():
        model = ModelSource("70b", "model", None, False).load_deferred()
        with Plan() as plan:
            place(model, Processes(Launch(rank=37, size=64)), torch.device("cpu"), in_shards=True)
        shards = [it.to_local() for it in model.parameters()]
        assert {type(it) for it in shards} == {torch.Tensor}
        return model.num_parameters(), plan.elements, sum(it.untyped_storage().nbytes() for it in shards)

    def rank(_):
        distributed.init_process_group("fake", rank=37, world_size=64, store=FakeStore())
        return peak_growth(load)

    [((weights, read_here, held), besides)] = values(1, rank, variables=lambda *_: {})
    assert (weights, read_here, held) == (70_553_706_496, weights // 64, 4 * weights // 64)
    assert besides < 2 * 8192 * 28672  # less than one matrix of a layer, as it is stored


@pytest.mark.parametrize("fsdp", [False, True], ids=["ddp", "fsdp"])
@pytest.mark.parametrize("options", [{}, {"peft_config": LoraConfig(r=2), "bf16": True}], ids=["full", "lora in bf16"])
@pytest.mark.slow_unless(lambda options, fsdp: fsdp != bool(options))
def test_each_byte_is_hashed_once_in_the_job_and_the_identity_is_that_of_one_process(options, fsdp, monkeypatch):
    (model := tiny_model("qwen3", vocab_size=401)).save_pretrained("base")
    counts = []

    def counted_blocks(tensor):
        counts.append(tensor.nbytes)
        return blocks_of(tensor)

    monkeypatch.setattr("truestep.scoring.reference.identity.blocks_of", counted_blocks)

    def identity(_, **more):
        run = trainer("dpo", token_rows("dpo", 2), "base", **copy.deepcopy(options), global_batch_size=3, **more)
        monkeypatch.delattr(distributed.tensor.DTensor, "full_tensor") if fsdp and "fsdp" in more else None
        tensors = 4 * sum(map(torch.numel, run.model.parameters())) + 2 * sum(map(torch.numel, run.model.buffers()))
        return resuming.Identity(run.args, run.model, run._task.identity(None)).facts(), sum(counts), tensors

    identities, shares, (total, *_) = zip(*values(3, lambda rank: identity(rank, fsdp=fsdp)), strict=True)
    assert sum(shares) == total
    assert max(shares) < total / 3 + model.lm_head.weight.nbytes
    assert list(identities) == [identity(0, model_init_kwargs={"dtype": "float32"})[0]] * 3


@pytest.mark.parametrize(("family", "options"), [("mixtral", {}), ("llama", {"peft_config": LoraConfig(r=2)})])
def test_dpo_by_name_under_bf16_resumes_in_shards_exactly(family, options):
    tiny_model(family).save_pretrained("base")

    def train(_):
        def run(**more):
            more |= {"bf16": True, "fsdp": True, "global_batch_size": 2, "save_strategy": "steps", "save_steps": 1}
            return trainer("dpo", token_rows("dpo", 6), "base", ref_model="base", **copy.deepcopy(options), **more)

        (unbroken := run()).train()
        (resumed := run()).train(resume_from_checkpoint="out/checkpoint-1")
        assert torch.equal(flat_weights(resumed.model), flat_weights(unbroken.model))
        assert resumed.evaluate(token_rows("dpo", 2, seed=9))["eval_loss"] > 0
        return history(unbroken, "rewards/chosen")[0]

    assert abs(values(2, train)[0]) < 0.01


OPERATIONS = {
    "rows of a cast": lambda a, b: a.double()[2:5][1:],
    "a transpose": lambda a, b: a.t().contiguous()[1:3],
    "experts": lambda a, b: torch.cat([torch.stack([a, b, a]), torch.stack([b, a, b])], 1).chunk(2)[1],
    "fused rows": lambda a, b: torch.cat([a, b])[5:9],
    "columns": lambda a, b: a.chunk(2, 1)[1][3:],
    "every other row": lambda a, b: a[1::2],
    "no rows": lambda a, b: a[:0],
    "a sum": lambda a, b: a + b,
    "a write through a view": lambda a, b: (a[2:4].t().mul_(2), a[1:])[1],
    "a copy from before a write": lambda a, b: (a.clone(), a.zero_())[0],
    "a view from before a write": lambda a, b: (a[3:], a.copy_(b))[0],
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_deferred_tensor_gives_what_an_ordinary_one_does(name, monkeypatch):
    monkeypatch.setattr("truestep.models.deferred._ELEMENTS_AT_ONCE", 8)
    save_file(tensors := {"a": torch.randn(7, 4), "b": torch.randn(7, 4)}, "file")
    assert torch.equal(read(OPERATIONS[name](**deferred_file(Path("file")))), OPERATIONS[name](**tensors))
