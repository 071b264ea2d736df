"""A small Llama with a tokenizer, saved as on the hub, and words to train it on."""

import tokenizers
import transformers
from families import build

WORDS = ["the", "kernel", "reads", "a", "tile", ",", "and", "the", "cube", "multiplies", "it", "."]
SPECIAL = {"unk_token": "?", "eos_token": "<|im_end|>", "pad_token": "<pad>"}


def save_checkpoint(folder):
    vocabulary = {word: index for index, word in enumerate(dict.fromkeys([*SPECIAL.values(), *WORDS]))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **SPECIAL).save_pretrained(folder)
    build("llama", tie_word_embeddings=True).save_pretrained(folder)
    return folder
