import re
from importlib import metadata


def test_the_version_is_the_packages_with_a_hash(cli):
    status, out, _ = cli("--version")
    assert status == 0 and re.fullmatch(rf"seamline {re.escape(metadata.version('seamline'))}\+[0-9a-f]+\n", out)


def test_no_commands_summary_is_cut_short(cli):
    summaries = cli("--help").out.partition("Commands:")[2]
    assert "perplexity" in summaries and "..." not in summaries


def test_help_describes_the_arguments(cli):
    assert re.search(r"Arguments:\s+MODEL +A GGUF file.*OUT.gguf +The file to write", cli("quantize", "-h").out, re.S)


def test_a_whole_number_may_be_written_with_a_point(cli, tiny):
    planned = cli("graph", tiny, "--devices", "cpu", "-ub", "48.0")
    assert planned.status == 0 and "T <= 48" in planned.out
    refused = cli("graph", tiny, "--devices", "cpu", "-ub", "48.5")
    assert refused.status == 2 and "'48.5' is not a valid integer" in refused.err
