"""Small untrained checkpoints, saved as the model libraries save them."""

import torch
import transformers

WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] the a red cat dog sat ran on mat".split()
SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}


def bert(kind, folder="bert", seed=0, **settings):
    """Save a model of this class with BERT's tokenizer, and return both."""
    torch.manual_seed(seed)
    config = kind.config_class(vocab_size=len(WORDS), initializer_range=0.5, **SMALL | settings)
    model = kind(config).eval()
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(WORDS)})
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer
