"""An estimate, with nothing measured: a pass of a Llama 70B on H100s, by our collectives and by the usual ones."""

LAYERS = 80
HIDDEN = 8192
MLP = 28_672
VOCABULARY = 128_256
WEIGHT_BYTES = 139e9
MEMORY_RATE = 3.0e12  # bytes a second, assumed of a nominal 3.35e12
LINK_RATE = 350e9  # bytes a second, assumed of a nominal 450e9
LATENCY = 10e-6  # assumed, for any collective

# The bytes of a row that each collective moves. What feeds a matmul has 16 bits, and the residual stream 32.
GATHERED = [2 * HIDDEN, 4 * HIDDEN, 2 * MLP, 4 * HIDDEN] * LAYERS + [4 * VOCABULARY]
_REDUCED = 2 * 2 * HIDDEN  # in 16 bits, scattered and then gathered
USUAL = [_REDUCED] * (2 * LAYERS + 1) + [2 * VOCABULARY]


def pass_ms(row_bytes: list[int], size: int, rows: int) -> float:
    moved = rows * sum(row_bytes) * (size - 1) / size
    return 1000 * (WEIGHT_BYTES / size / MEMORY_RATE + len(row_bytes) * LATENCY + moved / LINK_RATE)


def main() -> None:
    print(f"ESTIMATED, from {MEMORY_RATE / 1e12} TB/s of memory, {LINK_RATE / 1e9:g} GB/s links", end=" ")
    print(f"and {LATENCY * 1e6:g} microseconds a collective")
    print("GPUs  rows  all-gathers   MiB     ms  all-reduces   MiB     ms  ratio")
    for size in (4, 8):
        ours = [4 * HIDDEN * size, *GATHERED]  # every rank sends a whole row of the embedding
        for rows in (1, 16, 64):
            times = [pass_ms(each, size, rows) for each in (ours, USUAL)]
            cells = (
                f"{len(each):12} {rows * sum(each) * (size - 1) / size / 2**20:5.0f} {ms:6.1f}"
                for each, ms in zip((ours, USUAL), times, strict=True)
            )
            print(f"{size:4} {rows:5}", *cells, f"{times[0] / times[1]:6.2f}")


if __name__ == "__main__":
    main()
