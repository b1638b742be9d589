"""The `tldp check` command."""

import json
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from tldp_pricing.cli.output_files import exit_on_termination
from tldp_pricing.cli.supervision import continue_in_child_process
from tldp_pricing.errors import TldpError


def run_command(
    config: Annotated[Path, typer.Argument(metavar="[CONFIG]", help="The config to check.")] = Path("tldp.toml"),
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
    database: Annotated[
        str | None,
        typer.Option(
            metavar="URL", help="Also report what applying the config to this store would change. It is not modified."
        ),
    ] = None,
) -> None:
    """Validate a config and its history files without serving.

    Reports whether prices varied enough to estimate demand, and how many customers are needed to measure a lift.
    """
    if database is not None:
        # Created before the fork, so that the parent deletes a temporary copy of the store if the child is killed.
        with exit_on_termination(), tempfile.TemporaryDirectory(prefix="tldp-") as temporary_directory:
            continue_in_child_process()
            _check_against_store(config, database, Path(temporary_directory), as_json=as_json)
        return
    continue_in_child_process()

    from tldp_pricing.config import load_config
    from tldp_pricing.onboarding.check_output import build_json_document, build_report
    from tldp_pricing.onboarding.config_check import check_config

    checks = check_config(load_config(config))
    if as_json:
        print(json.dumps(build_json_document(checks), indent=2))
    else:
        build_report(config, checks).print_to_terminal()


def _check_against_store(config_path: Path, database_url: str, temporary_directory: Path, *, as_json: bool) -> None:
    """Print the checks and the dry run. Then raise `TldpError` if the config is refused or a source is invalid."""
    from tldp_pricing.config import load_config
    from tldp_pricing.onboarding.check_output import build_json_document, build_report
    from tldp_pricing.onboarding.config_check import check_config
    from tldp_pricing.onboarding.dry_run_output import build_dry_run_report
    from tldp_pricing.rollout.dry_run import simulate_rollout
    from tldp_pricing.store.read_only import open_read_only_store

    config = load_config(config_path)
    with open_read_only_store(database_url, temporary_directory) as store:
        dry_run = simulate_rollout(store, config)
    checks, error_message = [], dry_run.error
    if dry_run.is_accepted:
        try:
            checks = check_config(config)
        except TldpError as error:  # The store can supply the rows or covariate ranges that the files lack.
            error_message = f"the store would accept the config, but it is invalid without the store's data: {error}"
    if as_json:
        print(json.dumps(build_json_document(checks) | {"dry_run": dry_run.model_dump(mode="json")}, indent=2))
    else:
        if checks:
            build_report(config_path, checks).print_to_terminal()
            print()
        build_dry_run_report(dry_run).print_to_terminal()
    if error_message:
        raise TldpError(error_message)
