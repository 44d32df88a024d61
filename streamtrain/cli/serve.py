"""Serve a policy over a websocket, in openpi's protocol. Each connection is one episode at a time."""

import argparse
import math
import sys
from typing import Any

from streamtrain.cli.flags import (
    STORED_MODEL,
    Parser,
    add_checkpoint_flag,
    add_limits_flag,
    add_settings,
    given_settings,
)
from streamtrain.errors import StreamtrainError, check_whole, printable_lines, require
from streamtrain.planning.limits import default_limits, limits_text
from streamtrain.planning.sources import with_absolute_paths
from streamtrain.runs.display import aligned, labelled
from streamtrain.runs.folder import RunFolder
from streamtrain.runs.verdict import Verdict
from streamtrain.runtime.description import warn_of_failed_verdict
from streamtrain.runtime.policy import Policy
from streamtrain.serving.access import check_exposure, read_token, tls_context
from streamtrain.serving.session import Service
from streamtrain.settings.definitions import Settings
from streamtrain.training.loading import code_of, load_policy, model_source
from streamtrain.units import parse_bytes, parse_seconds

_SETTINGS = ("model", "observations", "action")
_HELPS = STORED_MODEL | {
    "observations": "where a policy input is among the client's keys, as state=observation/state",
    "action": "the outputs to join into `actions`, as arm,grip (default: the action, or else all)",
}


def add_flags(parser: Parser) -> None:
    parser.usage = "%(prog)s RUN_OR_EXPORT [--host H] [--port N] [--token-file F] [flags]"
    parser.add_argument("run", metavar="RUN_OR_EXPORT", help="the policy: a run folder or an export")
    for name, metavar, default, text in (
        ("--host", "H", "127.0.0.1", "the address to listen on; 0.0.0.0 for all"),
        ("--port", "N", 8000, "the port to listen on; 0 for any free one"),
        ("--token-file", "F", None, "a file with the token that clients must give"),
        ("--tls-cert", "FILE", None, "a PEM certificate, to encrypt connections"),
        ("--tls-key", "FILE", None, "the certificate's private key, unless it is in the same file"),
        ("--max-message", "SIZE", "32MiB", "the largest request"),
        ("--max-connections", "N", 16, "the most clients at once"),
        ("--idle-timeout", "TIME", "10m", "close a connection that sends nothing for this long"),
    ):
        shown = text + " (default: %(default)s)" * (default is not None)
        parser.add_argument(
            name, metavar=metavar, default=default, type=int if metavar == "N" else str, help=shown
        )
    for name, text in (
        ("--no-token", "let anyone who can reach --host use the policy"),
        ("--single-step", "give openpi clients one action per call instead of a chunk"),
        ("--strict", "reject an input that is far outside its demonstrated range, instead of warning"),
    ):
        parser.add_argument(name, action="store_true", help=text)
    parser.add_argument(
        "--bgr", metavar="CAMERA", nargs="*", help="these cameras, or all, send blue, green, red arrays"
    )
    parser.add_argument(
        "--crop",
        metavar="[CAMERA=]BOX",
        action="append",
        help="crop frames to the recorded view, where BOX is center or LEFT,TOP,WIDTH,HEIGHT",
    )
    add_checkpoint_flag(parser)
    add_limits_flag(parser)
    add_settings(parser, _SETTINGS, helps=_HELPS)


def run(arguments: argparse.Namespace) -> None:
    for module in ("websockets", "msgpack"):
        require(module, "serve", "streamtrain serve")
    from streamtrain.serving.server import Server, ServerOptions

    settings = with_absolute_paths(Settings.from_values(given_settings(arguments, _SETTINGS)))
    if not 0 <= arguments.port < 2**16:
        raise StreamtrainError(f"--port must be from 0 to 65535, not {arguments.port}")
    check_whole("--max-connections", arguments.max_connections, 1)
    options = ServerOptions(
        arguments.host,
        arguments.port,
        None if arguments.token_file is None else read_token(arguments.token_file),
        tls_context(arguments.tls_cert, arguments.tls_key),
        _quantity("--max-message", parse_bytes, arguments.max_message),
        arguments.max_connections,
        _quantity("--idle-timeout", parse_seconds, arguments.idle_timeout),
    )
    check_exposure(options.host, options.token, arguments.no_token, options.tls)
    service = Service(
        _policy(arguments, settings), settings.observations, settings.action, arguments.single_step
    )
    Server(service, options, _log).run(lambda url: print(_summary(service, url), flush=True))


def _policy(arguments: argparse.Namespace, settings: Settings) -> Policy:
    folder = RunFolder.open(arguments.run) if RunFolder(arguments.run).has_run else None
    verdict = Verdict.read(folder.path) if folder and arguments.checkpoint is None else None
    if verdict and verdict.passed is False:
        warn_of_failed_verdict({"verdict": "failed"})
    return load_policy(
        arguments.run,
        checkpoint=arguments.checkpoint,
        limits=arguments.limits or (default_limits(folder) if folder else None),
        strict=arguments.strict,
        bgr=arguments.bgr is not None and (arguments.bgr or True),
        crop=_crops(arguments.crop or []),
        **code_of(settings.model or (model_source(folder) if folder else None)),
    )


def _crops(texts: list[str]) -> Any:
    crops = {}
    for camera, _, box in (text.rpartition("=") for text in texts):
        parts = [part.strip() for part in box.lower().split(",")]
        crops[camera] = tuple(map(int, parts)) if all(map(str.isdecimal, parts)) else ",".join(parts)
    if "" in crops and len(texts) > 1:
        raise StreamtrainError("give --crop once for all cameras, or each time as CAMERA=BOX")
    return crops.get("", crops)


def _quantity(flag: str, parse: Any, text: str) -> Any:
    try:
        if not 0 < (value := parse(text)) < math.inf:
            raise ValueError("above 0")
    except (ValueError, OverflowError) as error:
        raise StreamtrainError(f"{flag} must be {error}, not {text!r}") from None
    return value


def _log(text: str) -> None:
    print(printable_lines(text), file=sys.stderr, flush=True)


def _summary(service: Service, url: str) -> str:
    signature = service.policy.signature
    sources = {**signature.define, **service.observations}
    actions = f"[{service.steps}, {service.size}], from {','.join(map(str, service.parts))}"
    if signature.remembers and signature.horizon > 1:
        actions += "\nThis policy remembers earlier steps, so an openpi client must call it at every step."
    return labelled(
        {
            "inputs": aligned(
                (
                    it.name,
                    it.kind,
                    f"from {sources[it.name]}" if it.name in sources else "",
                )
                for it in signature.inputs
            ),
            "actions": actions,
            "rate": f"{signature.rate:g} Hz" if signature.rate else "",
            "limits": limits_text(signature),
            "serving": url,
        }
    )
