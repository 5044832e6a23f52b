import pytest

import kerasft


@pytest.fixture
def texts(tokenizer):
    """Loads data with no template, and gives each example as `prompt|reply`."""
    tokenizer.chat_template = None

    def load(source, **options):
        found = []
        for example in kerasft.load_dataset(source, tokenizer, max_length=4096, **options).examples:
            parts = (tokenizer.decode(example.ids[example.trained == n]) for n in (False, True))
            found.append("|".join(parts).removeprefix("<s>").removesuffix("</s>"))
        return found

    return load


@pytest.fixture
def ids(tokenizer):
    def load(source, **options):
        data = kerasft.load_dataset(source, tokenizer, max_length=4096, **options)
        return [(example.ids.tolist(), example.trained.tolist()) for example in data.examples]

    return load
