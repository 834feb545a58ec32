"""Two ranks over NCCL take the step that one takes. They may share a GPU. Each rank runs this file as a script."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig

from support import policy, tasks
from support.cuda import IN_BF16, needs_cuda
from support.models import tiny_model
from support.oracle import flat_weights, gap
from support.processes import free_port, torchrun_variables
from support.runs import GradientWatcher, history, trainer
from support.text import token_rows, tokenizer

pytestmark = [pytest.mark.cuda, needs_cuda]


def offline(objective, **settings):
    def build(**options):
        data = token_rows("dpo" if objective == "dpo" else "sft", 13)
        common = {"global_batch_size": 6, "learning_rate": 0.02, "eval_dataset": data[:5], "eval_strategy": "epoch"}
        common |= {"save_strategy": "epoch", "overwrite_output_dir": True, "use_cpu": False}
        model = tiny_model("qwen3") if objective == "any" else "base"
        return trainer(objective, data, model, **common | settings | options)

    return build


def online(**options):
    model = policy.policy(head_dim=16, attn_implementation="eager")
    return policy.build(model=model, use_cpu=False, **options)


# With the gap that is allowed. The gradient of one rank in bf16 is off by about 2e-2 itself.
CASES = {
    "any model": (offline("any", data_collator=tasks.pad, per_device_train_batch_size=1), 1e-5),
    "sft": (offline("sft", model_init_kwargs={"attn_implementation": "eager"}, max_grad_norm=1.0), 1e-5),
    "dpo in bf16": (offline("dpo", max_tokens_per_micro_batch=30, **IN_BF16), 4e-2),
    "lora in bf16": (offline("sft", peft_config=LoraConfig(target_modules="all-linear"), **IN_BF16), 4e-2),
    "grpo": (online, 1e-5),
}


def results(case, **options):
    torch.manual_seed(0)
    run = CASES[case][0](callbacks=[watcher := GradientWatcher()], **options)
    run.train()
    run.save_model()
    return watcher.gradients[0], flat_weights(run.model), history(run) + history(run, "eval_loss")


@pytest.mark.parametrize("fsdp", [False, True], ids=["ddp", "fsdp"])
def test_two_ranks_take_the_step_of_one(fsdp):
    tiny_model("qwen3", head_dim=16).save_pretrained("base")
    tokenizer().save_pretrained("base")
    port, ranks = free_port(), []
    for rank in range(2):
        variables = {name: str(it) for name, it in torchrun_variables(rank, 2, port).items()}
        variables["PYTHONPATH"] = os.pathsep.join(sys.path)
        # NCCL refuses two ranks on one GPU of one host, so each is a host of its own, on loopback.
        variables |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        with Path(f"log-{rank}").open("w") as log:
            command = [sys.executable, __file__, str(fsdp)]
            ranks.append(subprocess.Popen(command, env=os.environ | variables, stdout=log, stderr=log))
    try:
        statuses = [it.wait(timeout=100) for it in ranks]
    except subprocess.TimeoutExpired:
        statuses = []
    for it in ranks:
        it.kill()
    assert statuses == [0, 0], "\n".join(Path(f"log-{rank}").read_text()[-1800:] for rank in range(2))

    found, other = (torch.load(f"results-{rank}.pt") for rank in range(2))
    for case, (gradient, weights, losses) in found.items():
        expected, tolerance = results(case), CASES[case][1]
        assert gap(gradient, expected[0]) < tolerance, case
        assert losses == pytest.approx(expected[2], rel=10 * tolerance, abs=1e-5), case
        assert torch.equal(weights, other[case][1]), case
    assert list(found) == list(CASES)


if __name__ == "__main__":
    torch.set_num_threads(1)
    everything = {case: results(case, fsdp=sys.argv[1] == "True") for case in CASES}
    torch.save(everything, f"results-{os.environ['RANK']}.pt")
