"""Tiny random checkpoints with the answers of `transformers`, in tests/fixtures/families.

Each module here is one family, and has a `build()` that writes the folders of its variants:

    checkpoint/   the files that a publisher would ship
    cases.json    conversations and their answers (see `reference.cases`)
    counts.json   what pictures cost at the real checkpoint's settings (see `kit.counts`)
"""
