"""The commands and their options. A class's docstring is its line in `--help`, and the module of its name runs it."""

from collections.abc import Sequence
from pathlib import Path

from pe_jax import options
from pe_jax.options import Options, count, option, positional, repeated

_PRESETS = ", ".join(sorted(path.stem for path in Path(__file__).parent.parent.glob("presets/*.yaml")))
_MODEL = "a run directory, hf:NAME, or a Hugging Face folder"
_SCALING = "of RoPE, such as 'yarn(factor=4)'"
_FROM_FILE = "the same, from a file of text or a .mid file"


class Hosts(Options):
    """Cloud TPU, Slurm and MPI are detected. Elsewhere give:"""

    coordinator: str | None = option("an address of host 0", metavar="HOST:PORT")
    hosts: int | None = option("the number of processes", metavar="N")
    host_index: int | None = option("this one's number, from 0", metavar="I")


class Json(Options):
    json: bool = option("print JSON, and nothing else, to standard output", False)


class Configured(Options):
    settings: Sequence[str] = positional(
        f"a YAML file or a preset ({_PRESETS}), then settings such as model.encoding=rope data.path=books/ "
        "train.steps=1000 run_dir=runs/mine",
        "[CONFIG] key=value",
        nargs="*",
    )


class Train(Configured, Hosts):
    """train a model, or each run of a sweep; the same command resumes"""

    list: bool = option("print each run's index, state and folder, and train nothing", False)
    json: bool = option("with --list, print JSON", False)
    index: int | None = option("train only this run of --list, as a job array's task does", metavar="I")


class Status(Json):
    """show each run's state, step, last loss, speed and time left"""

    folders: Sequence[str] = positional("a run's or a sweep's directory, or a folder of those", "FOLDER", "+")


class Eval(Json, Hosts):
    """evaluate runs and public models, for a table, JSON and a plot"""

    runs: Sequence[str] = positional(
        "a run's or a sweep's directory, hf:NAME, or a Hugging Face folder", "RUN", "+"
    )
    plot: str | None = option(
        "a .png, .pdf or .svg (default: in the runs' directory, or else here)", metavar="FILE"
    )


class Generate(Json, Hosts):
    """continue a prompt, or translate it line by line"""

    runs: Sequence[str] = positional(_MODEL, "RUN", nargs=1)
    prompt: str | None = option("the start of the document (default: nothing)")
    prompt_file: str | None = options.path(_FROM_FILE, metavar="FILE")
    chat: bool = option("reply to the prompt as a user's message, by the model's chat template", False)
    bars: int | None = count("take only the first N bars of a .mid file")
    out: str | None = option("write music to this .mid file, in place of printing it", metavar="FILE")
    tokens: int | None = count("the most new tokens (default: 64)")
    samples: int | None = count("continuations, made as one batch (default: 1)")
    chunk: int | None = count("tokens of the prompt to read at once (default: 512)")
    temperature: float | None = option("(default: 0, which is greedy)")
    top_k: int | None = option("sample among the K likeliest tokens", metavar="K")
    top_p: float | None = option("sample among the likeliest that sum to P", metavar="P")
    seed: int | None = option("of the sampling (default: 0)")
    stop: Sequence[str] | None = repeated("end before this", "TEXT", default=None)
    beams: int | None = option("for a translator (default: 4)")
    length_penalty: float | None = option("on short translations (default: 0.6)")
    scaling: str = option(_SCALING, "none")
    dtype: str | None = options.dtype()
    mesh: str | None = options.mesh()
    trust_code: bool = options.trust_code()


class Attention(Options):
    """save a model's maps of attention on your own text, as a picture and as arrays"""

    runs: Sequence[str] = positional(_MODEL, "RUN", nargs=1)
    text: str | None = option("the document")
    text_file: str | None = options.path(_FROM_FILE, metavar="FILE")
    layers: tuple[int, ...] | None = option("counting from 0 (default: all)", metavar="N,...")
    heads: tuple[int, ...] | None = option("counting from 0 (default: all)", metavar="N,...")
    plot: str | None = option("a .png, .pdf or .svg (default, without --arrays: in the run)", metavar="FILE")
    arrays: str | None = option("an .npz file, for the weights", metavar="FILE")
    scaling: str = option(_SCALING, "none")
    trust_code: bool = options.trust_code()


class Export(Options):
    """write a model's weights, config and tokenizer for transformers"""

    run: str = positional(_MODEL, "RUN")
    folder: str = positional("a new or empty one", "FOLDER")
    scaling: str = option(_SCALING, "none")
    dtype: str | None = option("float32, bfloat16 or float16 (default: that of the stored weights)")
    trust_code: bool = options.trust_code()


class Report(Options):
    """tabulate and plot many runs, as means over seeds"""

    runs: Sequence[str] = positional("a run's or a sweep's directory, or a file of `eval --json`", "RUN", "+")
    out: str = option("where to write", "report", metavar="FOLDER")
    baseline: str | None = option("add the differences from this row, paired by seed", metavar="ROW")
    best: Sequence[str] = repeated("show each group at its best value of, say, train.learning_rate", "KEY")
    row: Sequence[str] = repeated("show only the rows that are named, in that order; * is any text", "NAME")
    table: Sequence[str] = repeated("the same for tables, such as length-loss", "NAME")
    rename: Sequence[tuple[str, str]] = repeated("rename a row, or caption a table", ("OLD", "NEW"), nargs=2)


class Show(Json):
    """draw what encodings do to the logits, and print what they cost; it needs no run"""

    encodings: Sequence[str] = positional(
        "such as rope, 'pope(base=5e5)' or my_pe.py:Damped", "ENCODING", "+"
    )
    out: str | None = option("a .png, .pdf or .svg (default: encodings.png, or a free name)", metavar="FILE")
    heads: int = count("of the layer", 8)
    head_dim: int = count("the width of a head", 64)
    train_length: int = count("to compare wavelengths with, and count FLOPs at", 1024)
    length: int | None = count("how far the query looks back (default: four times the training length)")


class Prepare(Configured, Json, Hosts):
    """tokenise a corpus, and parse it if need be, as training would"""


class Plan(Configured, Json):
    """compile a training step for chips that this machine lacks, and see whether it fits"""

    topology: str = option(
        "a TPU slice such as v5e:16x16, v6e:8x8 or v5p:4x4x4, or GPUs such as a100:8, l4:1, h100:8 or b200:8",
        options.REQUIRED,
    )


class Check(Json):
    """run the contract on each encoding, and compare each implementation here with the reference"""

    encoding: Sequence[str] | None = repeated("such as my_pe.py:Damped (default: all)", "ENCODING", None)
    interpret: bool = option("also run the Pallas kernels on the CPU, slowly", False)


_ALL: list[type[Options]] = [
    Train,
    Status,
    Eval,
    Generate,
    Attention,
    Export,
    Report,
    Show,
    Prepare,
    Plan,
    Check,
]
COMMANDS = {command.name(): command for command in _ALL}
