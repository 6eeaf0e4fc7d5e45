"""SentencePiece's BPE. transformers' conversion ranks merges by id and not by score, so it splits indents wrongly."""

from collections.abc import Container, Sequence

from tokenizers import Tokenizer, decoders, models, normalizers

_SPACE = "\u2581"  # as SentencePiece writes it


def pieces_tokenizer(
    vocabulary: dict[str, int], scores: Sequence[float], special: Container[str], prefix_space: bool = True
) -> Tokenizer:
    """scores: by id. special: the pieces that no merge makes. prefix_space: a text's first word gets one too."""
    pieces = sorted(vocabulary, key=lambda piece: -scores[vocabulary[piece]])
    splits = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(len(piece) - 1, 0, -1))
    merges = [
        (left, right)
        for left, right in splits
        if left in vocabulary and right in vocabulary and left + right not in special
    ]
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    prepend, strip = ([normalizers.Prepend(_SPACE)], [decoders.Strip(" ", left=1)]) if prefix_space else ([], [])
    backend.normalizer = normalizers.Sequence([*prepend, normalizers.Replace(" ", _SPACE)])
    backend.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    return backend
