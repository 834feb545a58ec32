import peft
import pytest

import truestep
from support.models import tiny_model
from support.runs import trainer
from support.text import token_rows


def test_a_ref_model_with_virtual_tokens_is_refused():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    with pytest.raises(truestep.InputError, match="ref_model has an adapter that adds virtual tokens"):
        trainer("dpo", token_rows("dpo", 1), ref_model=peft.get_peft_model(tiny_model(), config)).train()
