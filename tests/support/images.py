"""Tiny random vision-language models with real processors, generated pictures, and the plain computation on them."""

import copy
from functools import cache

import numpy as np
import torch
import transformers as hf
from PIL import Image
from torch.nn import functional

from support.models import VOCABULARY_SIZE
from support.oracle import flat_gradient
from support.text import rows, tokenizer
from truestep import SFTConfig
from truestep.models.precision import Precision
from truestep.tasks.sequences.causal_lm import CausalLM
from truestep.tasks.supervised.texts import tokenised_texts

_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT = _SIZES | {"num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.15, "bos_token_id": 0}
_TEXT |= {"eos_token_id": 1, "pad_token_id": None, "vocab_size": VOCABULARY_SIZE + 64}
_TOWER = _SIZES | {"hidden_size": 16, "image_size": 8, "patch_size": 4, "initializer_range": 0.15}
_QWEN_TOWER = {"depth": 2, "num_heads": 2, "patch_size": 2, "initializer_range": 0.15}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}


def template(image="<image>"):
    parts = "{% for p in m.content %}{{ '" + image + "' if p.type == 'image' else p.text }}{% endfor %}"
    turns = "{% for m in messages %}<|open|>{{ m.role }}\n" + parts + "<|close|>\n{% endfor %}"
    return turns + "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"


def picture(seed, size=(8, 8)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), dtype=np.uint8))


def _with_tokens(*tokens, **named):
    tok = tokenizer()
    tok.add_special_tokens({"additional_special_tokens": [*tokens, *named.values()]})
    tok._set_model_specific_special_tokens(named)
    return tok


def _llava():
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    options = {"chat_template": template(), "num_additional_image_tokens": 1}
    processor = hf.LlavaProcessor(images, _with_tokens("<image>"), 4, "default", **options)
    text, tower = hf.LlamaConfig(**_TEXT), hf.CLIPVisionConfig(**_TOWER)
    config = hf.LlavaConfig(vision_config=tower, text_config=text, image_token_id=processor.image_token_id)
    return hf.LlavaForConditionalGeneration(config), processor


def _idefics3():
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    images = hf.Idefics3ImageProcessorPil(size={"longest_edge": 16}, max_image_size={"longest_edge": 8})
    processor = hf.Idefics3Processor(images, _with_tokens("<global-img>", *tiles), 4, chat_template=template())
    named = {"image_token_id": processor.image_token_id, "scale_factor": 2, "pad_token_id": 1}
    config = hf.Idefics3Config(
        vision_config=_TOWER | {"patch_size": 2}, text_config=_TEXT | {"model_type": "llama"}, **named
    )
    return hf.Idefics3ForConditionalGeneration(config), processor


def _qwen(processor_class, config_class, model_class, text, tower):
    class WithoutVideo(processor_class):
        """Its video processor would need torchvision."""

        def check_argument_for_proper_class(self, name, argument):
            pass

        @classmethod
        def get_attributes(cls):
            return ["image_processor", "tokenizer"]

        def __init__(self, **parts):
            self.image_token, self.video_token = "<|image_pad|>", "<|video_pad|>"
            self.image_token_id, self.video_token_id = tok.convert_tokens_to_ids([self.image_token, self.video_token])
            self.vision_start_token, self.vision_end_token = "<|vision_start|>", "<|vision_end|>"
            hf.ProcessorMixin.__init__(self, **parts)

    tok = _with_tokens(*(names := ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]))
    images = hf.Qwen2VLImageProcessorPil(patch_size=2, size={"shortest_edge": 16, "longest_edge": 256})
    processor = WithoutVideo(image_processor=images, tokenizer=tok, chat_template=template("".join(names[:3])))
    keys = [f"{it}_token_id" for it in ("vision_start", "image", "vision_end", "video")]
    ids = dict(zip(keys, tok.convert_tokens_to_ids(names), strict=True))
    text = _TEXT | {"rope_parameters": _MROPE} | text
    return model_class(config_class(text_config=text, vision_config=_QWEN_TOWER | tower, **ids)), processor


_QWEN3 = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32, "num_position_embeddings": 4}


def _qwen2_vl():
    classes = hf.Qwen2VLProcessor, hf.Qwen2VLConfig, hf.Qwen2VLForConditionalGeneration
    return _qwen(*classes, {}, {"embed_dim": 16, "hidden_size": 32})


def _qwen2_5_vl():
    classes = hf.Qwen2_5_VLProcessor, hf.Qwen2_5_VLConfig, hf.Qwen2_5_VLForConditionalGeneration
    tower = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32, "window_size": 8}
    return _qwen(*classes, {}, tower | {"fullatt_block_indexes": [1]})


def _qwen3_vl():
    classes = hf.Qwen3VLProcessor, hf.Qwen3VLConfig, hf.Qwen3VLForConditionalGeneration
    return _qwen(*classes, {}, _QWEN3 | {"deepstack_visual_indexes": [0]})


def _qwen3_5():
    text = {f"linear_{it}_head_dim": 8 for it in ("key", "value")} | {
        f"linear_num_{it}_heads": 2 for it in ("key", "value")
    }
    text |= {
        "layer_types": ["linear_attention", "full_attention"],
        "rope_parameters": _MROPE | {"partial_rotary_factor": 1.0},
    }
    return _qwen(hf.Qwen3VLProcessor, hf.Qwen3_5Config, hf.Qwen3_5ForConditionalGeneration, text, _QWEN3)


def _gemma3():
    tok = _with_tokens(boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>")
    images = hf.Gemma3ImageProcessorPil(size={"height": 8, "width": 8})
    processor = hf.Gemma3Processor(images, tok, template("<start_of_image>"), image_seq_length=4)
    named = {"mm_tokens_per_image": 4, "image_token_index": tok.image_token_id}
    model = hf.Gemma3ForConditionalGeneration(hf.Gemma3Config(text_config=_TEXT, vision_config=_TOWER, **named))
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.15)  # it starts at 0
    return model, processor


def _paligemma():
    images = hf.SiglipImageProcessorPil(size={"height": 8, "width": 8})
    images.image_seq_length = 4
    processor = hf.PaliGemmaProcessor(images, tokenizer(chat_template=None))
    text = _TEXT | {"model_type": "gemma", "vocab_size": len(processor.tokenizer)}
    tower = _TOWER | {"vision_use_head": False}
    named = {"image_token_index": processor.image_token_id, "projection_dim": 32, "hidden_size": 32}
    return hf.PaliGemmaForConditionalGeneration(
        hf.PaliGemmaConfig(vision_config=tower, text_config=text, **named)
    ), processor


@cache
def _built(family):
    torch.manual_seed(0)
    return globals()[f"_{family}"]()


def seeing(family="llava"):
    """Return a model and its processor."""
    return copy.deepcopy(_built(family))


def image_rows(kind, count=5):
    """Rows with none, one or two images of several sizes. The first two differ only in their image."""
    given = rows(kind, count)
    given[1] = given[0]
    shown = [[picture(0)], [picture(1)], [], [picture(2, (16, 8)), picture(3, (8, 12))], [picture(0)]]
    return [row | {"images": shown[number % 5]} for number, row in enumerate(given)]


def answer_log_probs(model, processor, row, side):
    """Score one answer of a chat row as a user of transformers would."""
    question = [*[{"type": "image"}] * len(row["images"]), {"type": "text", "text": row["prompt"][0]["content"]}]
    prompt = processor.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
    answer = row[side][0]["content"] + "<|close|>\n"
    inputs = processor(images=[row["images"]] if row["images"] else None, text=[prompt + answer], return_tensors="pt")
    size = len(processor.tokenizer.encode(answer))
    logits = model(**inputs, use_cache=False).logits[0, -size - 1 : -1]
    return -functional.cross_entropy(logits, inputs["input_ids"][0, -size:], reduction="none")


def loss_and_gradient(model, processor, data, reference=None, score=answer_log_probs):
    model = copy.deepcopy(model).eval()
    if reference is None:
        loss = -torch.cat([score(model, processor, row, "completion") for row in data]).mean()
    else:

        def reward(row, side):
            return 0.1 * (score(model, processor, row, side) - score(reference, processor, row, side).detach()).sum()

        loss = -functional.logsigmoid(
            torch.stack([reward(it, "chosen") - reward(it, "rejected") for it in data])
        ).mean()
    loss.backward()
    return loss.item(), flat_gradient(model)


def moved(model):
    """Return a copy with other weights, as a reference."""
    model = copy.deepcopy(model).eval()
    with torch.no_grad():
        for number, weight in enumerate(model.parameters()):
            weight += 0.02 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(number))
    return model


class TowerWatcher:
    """Counts the images, or tiles, that a model's vision tower is given, with gradients and without."""

    def __init__(self, model):
        self.trained = self.scored = 0
        first = next(it for it in model.modules() if isinstance(it, torch.nn.Conv2d))
        first.register_forward_pre_hook(self._see)

    def _see(self, _, inputs):
        self.trained += len(inputs[0]) * torch.is_grad_enabled()
        self.scored += len(inputs[0]) * (not torch.is_grad_enabled())


def tokenised(data, family="llava", processor=None, **settings):
    """Make SFT's examples, with no model run."""
    model, own = _built(family)
    args = SFTConfig("out", **settings)
    lm = CausalLM(model, processor or own, args, Precision(torch.device("cpu")))
    examples = tokenised_texts(lm.tokenising, args, data, "train_dataset", "train")
    return examples.sample(examples.count or 100)
