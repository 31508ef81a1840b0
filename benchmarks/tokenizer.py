"""Usage: tokenizer.py FOLDER TEXT_FILE

Times the `tokenizers` package on one thread, as tokenizer.cpp times ours.
"""

import os
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path

from tokenizers import Tokenizer


def best_seconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, timer=time.process_time, number=1))


def main() -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    file = str(Path(sys.argv[1], "tokenizer.json"))
    data = Path(sys.argv[2]).read_bytes()
    print(f"load: {1e3 * best_seconds(lambda: Tokenizer.from_file(file)):.0f} ms")

    # `encode_batch_fast` is its quickest call, since it tracks no offsets.
    tokenizer = Tokenizer.from_file(file)
    batch = [data.decode()]
    tokens = len(tokenizer.encode_batch_fast(batch)[0])
    seconds = best_seconds(lambda: tokenizer.encode_batch_fast(batch))
    print(f"text: {len(data) / 1e6:.1f} MB, {tokens} tokens, {len(data) / 1e6 / seconds:.1f} MB/s")


if __name__ == "__main__":
    main()
