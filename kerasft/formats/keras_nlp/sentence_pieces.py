"""Turns a SentencePiece model into a tokenizer of the `tokenizers` library, and back."""

import base64
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from kerasft._internal.errors import InputError, brief
from kerasft.formats.keras_nlp.definitions import Definition

MODEL = "vocabulary.spm"
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_BYTES = {f"<0x{byte:02X}>" for byte in range(256)}


def new_proto() -> Any:
    from sentencepiece import sentencepiece_model_pb2  # Slow to import, and seldom needed.

    return sentencepiece_model_pb2.ModelProto()


def read(path: Path) -> tuple[tokenizers.Tokenizer, str]:
    """Also gives the unknown token."""
    proto = parse(path)
    kinds, trainer, rules = proto.SentencePiece, proto.trainer_spec, proto.normalizer_spec

    def of_kind(*wanted: int) -> list[str]:
        return [piece.piece for piece in proto.pieces if piece.type in wanted]

    whole, unknown = of_kind(kinds.USER_DEFINED), of_kind(kinds.UNKNOWN)[0]
    # An added token starts the text afresh, which would give what follows it a prefix of its own.
    isolate = bool(whole) and (rules.add_dummy_prefix or rules.remove_extra_whitespaces)
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == kinds.NORMAL}
    ids = {piece.piece: index for index, piece in enumerate(proto.pieces)}
    model: models.Model
    if trainer.model_type == trainer.BPE:
        options = {"fuse_unk": True, "byte_fallback": trainer.byte_fallback}
        model = models.BPE(ids, merges(scores), unk_token=unknown, ignore_merges=isolate, **options)
    else:
        lowest, scores = min(scores.values(), default=0.0), scores | dict.fromkeys(whole, 0.0)
        scored = [(piece, scores.get(piece, lowest)) for piece in ids]
        model = models.Unigram(scored, ids[unknown], trainer.byte_fallback)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence(list(_normalizers(rules)))
    undo = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*undo, decoders.Strip(" ", int(rules.add_dummy_prefix))])
    # SentencePiece never finds these in text, but a chat template has no other way to give them.
    tokenizer.add_special_tokens(of_kind(kinds.CONTROL, kinds.UNKNOWN))
    if isolate:
        longest_first = "|".join(map(re.escape, sorted(whole, key=len, reverse=True)))
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(longest_first), "isolated")
    else:
        tokenizer.add_tokens([AddedToken(piece, normalized=True) for piece in whole])
    return tokenizer, unknown


def parse(path: Path) -> Any:
    proto = new_proto()
    import sentencepiece

    try:
        sentencepiece.SentencePieceProcessor(model_file=str(path))  # It checks the pieces.
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(
            f"{path} is not a SentencePiece model ({brief(error)}). Fetch it again."
        ) from None
    proto.ParseFromString(path.read_bytes())
    trainer, kind = proto.trainer_spec, proto.trainer_spec.model_type
    charsmap = proto.normalizer_spec.precompiled_charsmap
    normalized = normalizers.Precompiled(charsmap).normalize_str if charsmap else str
    whole = [piece.piece for piece in proto.pieces if piece.type == piece.USER_DEFINED]
    changed = [piece for piece in whole if normalized(piece) != piece or " " in piece]
    unsupported = {
        f"symbols that are spared normalisation, such as {changed[:1]}": bool(changed),
        f"model_type {trainer.ModelType.Name(kind)}": kind not in (trainer.BPE, trainer.UNIGRAM),
        "treat_whitespace_as_suffix": trainer.treat_whitespace_as_suffix,
        "escape_whitespaces off": not proto.normalizer_spec.escape_whitespaces,
    }
    for name in filter(unsupported.get, unsupported):
        raise InputError(
            f"{path} has {name}, which kerasft does not implement, so its token ids would be "
            "wrong. Use the model's transformers release, or choose another model."
        )
    return proto


def merges(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that make a piece, the best score first.

    Of equal scores it takes the leftmost, so the piece on the left grows before another starts.
    """
    cuts = ((piece[:at], piece[at:]) for piece in scores for at in range(1, len(piece)))
    pairs = [(left, right) for left, right in cuts if left in scores and right in scores]
    return sorted(pairs, key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])))


def _normalizers(rules: Any) -> Iterator[Any]:
    if rules.precompiled_charsmap:
        yield normalizers.Precompiled(rules.precompiled_charsmap)
    if rules.remove_extra_whitespaces:
        yield normalizers.Replace(Regex(rf"\A +|(?<= ) +|[ {SPACE}]+\z"), "")
    if rules.add_dummy_prefix:
        yield normalizers.Prepend(SPACE)
    yield normalizers.Replace(" ", SPACE)


def write(folder: Path, definition: Definition, controls: Collection[str]) -> None:
    """`controls` are the tokens that KerasNLP adds by id. Other added tokens are found in text."""
    proto, model, encode = new_proto(), definition.model, definition.backend.encode
    kinds, trainer, rules = proto.SentencePiece, proto.trainer_spec, proto.normalizer_spec
    if model["type"] == "BPE":
        trainer.model_type = trainer.BPE
        made = ["".join(pair) for pair in model["merges"]]
        scores = {piece: -float(rank) for rank, piece in enumerate(dict.fromkeys(made))}
    else:
        trainer.model_type, scores = trainer.UNIGRAM, dict(model["vocab"])
    trainer.byte_fallback = model["byte_fallback"] and definition.ids.keys() >= _BYTES
    types = dict.fromkeys(definition.whole_tokens(), kinds.USER_DEFINED)
    types |= dict.fromkeys(_BYTES if trainer.byte_fallback else (), kinds.BYTE)
    types |= dict.fromkeys(controls, kinds.CONTROL) | {definition.unknown: kinds.UNKNOWN}
    last = min(scores.values(), default=0.0) - 1
    for piece in sorted(definition.ids, key=definition.ids.__getitem__):
        score = 0.0 if piece in types else scores.get(piece, last)
        proto.pieces.add(piece=piece, score=score, type=types.get(piece, kinds.NORMAL))
    trainer.vocab_size, trainer.unk_piece = len(proto.pieces), definition.unknown
    trainer.unk_id = definition.ids[trainer.unk_piece]
    # A definition can spell these two in several ways, so they are observed.
    rules.add_dummy_prefix = encode("a").tokens[0].startswith(SPACE)
    rules.remove_extra_whitespaces = encode("a  a").ids == encode("a a").ids
    for step in definition.steps("normalizer", "Precompiled"):
        rules.precompiled_charsmap = base64.b64decode(step["precompiled_charsmap"])
    (folder / MODEL).write_bytes(proto.SerializeToString())
