"""Reads rows as prompts, for the methods that sample their own answers."""

from dataclasses import replace

from truestep.config.sampling import SamplingArguments
from truestep.data.encoding.prompts import PromptEncoder
from truestep.data.encoding.recipe import TokenRecipe, Truncation
from truestep.data.formats.prompts import prompt_formats
from truestep.data.sets import ExampleSet, Use
from truestep.errors import InputError
from truestep.tasks.sequences.tokenising import Tokenising


def tokenised_prompts(
    tokenising: Tokenising, args: SamplingArguments, dataset: object, name: str, use: Use
) -> ExampleSet:
    """Make an example of each row, and drop those whose prompt is over `max_length`.

    Its one sequence is the prompt as the model is given it, with no token trained. Its `source` has every column of
    the row, and as `prompt` the messages or, where no chat template is applied, the text.
    """
    if "weight" in args._columns:
        raise InputError("columns: this method does not weight rows. Let a reward function read that column.")
    return tokenising.examples(dataset, name, "eval" if use == "predict" else use, prompt_recipe(tokenising, args))


def prompt_recipe(tokenising: Tokenising, args: SamplingArguments) -> TokenRecipe:
    return replace(
        tokenising.recipe(prompt_formats(args.as_chat, args.chat_template_kwargs)),
        truncation=Truncation(args.max_length, drops_long=True),
        encoder=PromptEncoder,
        assistant_only=False,
        keeps_columns=True,
        images=None,
        refuses_images=True,
        positions=tokenising.positions,
    )
