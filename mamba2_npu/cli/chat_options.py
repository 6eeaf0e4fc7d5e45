"""The flag that chooses a chat template."""

import argparse
from typing import Any


def add_template_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--chat-template", help="a Jinja file, a model that has one, or 'default' (default: the model's)"
    )


def set_template(tokenizer: Any, args: argparse.Namespace) -> None:
    from ..chat.template import read_template

    if args.chat_template is None:
        return
    tokenizer.chat_template, special = read_template(args.chat_template)
    # As plain text, a message could spell them, and an answer would not stop at one.
    if missing := sorted(special - tokenizer.get_added_vocab().keys()):
        raise ValueError(
            f"the template of {args.chat_template} writes {', '.join(missing)}, which the tokenizer lacks; "
            "fine-tune the model with this --chat-template first"
        )
