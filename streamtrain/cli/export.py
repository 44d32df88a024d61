"""Convert a run's policy for a robot, and check in its runtime that it matches the trained model."""

import argparse
import json
from pathlib import Path
from typing import Any

from streamtrain.cli.flags import (
    STORED_MODEL,
    Parser,
    add_checkpoint_flag,
    add_limits_flag,
    add_settings,
    given_settings,
    results_alone_on_stdout,
)
from streamtrain.exporting.export import QUANTIZATIONS, export
from streamtrain.planning.limits import limits_text
from streamtrain.runs.display import aligned, columns_text, kind_text, labelled
from streamtrain.runtime.description import FORMATS, signature_in
from streamtrain.runtime.signature import Signature
from streamtrain.settings.definitions import settings_of
from streamtrain.units import format_bytes


def add_flags(parser: Parser) -> None:
    parser.usage = f"%(prog)s RUN --format {'|'.join(FORMATS)} --out DIR [flags]"
    parser.add_argument("run", metavar="RUN", help="the run folder to export")
    parser.add_argument(
        "--format", dest="target", metavar="|".join(FORMATS), required=True, help="the format to export to"
    )
    parser.add_argument("--out", metavar="DIR", required=True, help="a new or empty folder for the export")
    add_checkpoint_flag(parser)
    parser.add_argument(
        "--quantize",
        metavar="|".join(QUANTIZATIONS),
        help="store the weights in this smaller number type; litert only",
    )
    add_limits_flag(parser)
    parser.add_argument(
        "--raw-fields",
        action="store_true",
        help="let the policy apply the run's --define, so that the robot passes the fields as recorded",
    )
    parser.add_argument("--json", action="store_true", help="print the export's policy.json")
    add_settings(
        parser,
        settings_of("export"),
        helps=STORED_MODEL | {"episodes_dir": "episodes to check the export on (default: the run's own)"},
    )


def run(arguments: argparse.Namespace) -> None:
    with results_alone_on_stdout():
        description = export(
            arguments.run,
            arguments.target,
            arguments.out,
            checkpoint=arguments.checkpoint,
            quantize=arguments.quantize,
            limits=arguments.limits,
            raw_fields=arguments.raw_fields,
            quiet=False,
            **given_settings(arguments),
        )
    print(json.dumps(description, indent=2) if arguments.json else _summary(description, Path(arguments.out)))


def _summary(description: dict[str, Any], out: Path) -> str:
    check, model = description["check"], out / description["model"]
    errors = (
        (
            name,
            f"{error['differing']:.1%} of the choices differ, and logits by at most "
            f"{error['largest_raw']:.2g}"
            if "differing" in error
            else f"at most {error['largest']:.2g}, {error['mean']:.2g} on average, in the data's units",
        )
        for name, error in check["errors"].items()
    )
    size, kind = format_bytes(model.expanduser().stat().st_size), "real" if check["real"] else "random"
    is_h5 = description["format"] == "h5"
    resets = check["episodes"] - 1
    more = f"; the encoding of {check['sentences']} sentences" if "sentences" in check else ""
    return labelled(
        {
            "model": f"{model} ({size}, {description['weights']}, update {description['origin']['update']})",
            "inputs": aligned(
                (port["name"], kind_text(port), columns_text(port)) for port in description["inputs"]
            ),
            "rate": f"{description['rate']:g} Hz" if description["rate"] else "",
            "define": _definitions(description),
            "limits": limits_text(Signature.from_json(description) if is_h5 else signature_in(description)),
            "checked": f"against the model, on {check['steps']} {kind} steps and {resets} reset(s){more}",
            "differs": aligned(errors),
            "run it": f"st.load_policy({str(out)!r}), or on the robot through {out / 'runner.py'}",
        }
    )


def _definitions(description: dict[str, Any]) -> str:
    if own := description["define"]:
        return "\n".join(f"{name}={text} (the policy does this)" for name, text in own.items())
    lines = [f"{name}={text}" for name, text in description["origin"]["define"].items()]
    return "\n".join([*lines, "Make these on the robot, or export with --raw-fields."] if lines else [])
