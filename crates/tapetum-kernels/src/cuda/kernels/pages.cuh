// Pages of keys and values, and the tiles in which attention reads them. A tower's keys are first packed into pages
// too.
//
// For each key head, a page holds PAGE keys and then PAGE values, each padded with zeros to `padded` columns. Both are
// stored as 8 x 8 matrices of 128 consecutive bytes: all the columns of the first eight tokens, then of the next eight.
// The tensor cores read that order from shared memory without bank conflicts, so a page is copied there as it is.
//
// The query heads that share a key head are neighbouring *slots*, so that its keys are read once for all of them.

constexpr int PAGE = 32;

// The offset of one value among the keys, or the values, of consecutive tokens.
DEVICE int place_in_page(int token, int column, int padded) {
    return token / 8 * 8 * padded + column / 8 * 64 + token % 8 * 8 + column % 8;
}

// The offset of one head's keys in a page. Its values follow them.
DEVICE offset keys_of_head(unsigned page, offset page_stride, int head, int padded) {
    return page * page_stride + head * 2 * PAGE * padded;
}

// Block x works on one tile, for key head y.
struct Tile {
    // Slot s is query head `s % group` of row `first_row + s / group`.
    int first_row, first_slot, slots;
    // Where the sequence's pages start in `tables`, and the tokens that any of the slots sees.
    int table, first_token, end_token;

    // Without `tables` the pages are in order. A token past the tile's end gets its last page.
    DEVICE unsigned page(const unsigned* tables, int token) const {
        int index = min(token, end_token - 1) / PAGE;
        return tables ? tables[table + index] : index;
    }

    DEVICE bool has(int token) const { return token >= first_token && token < end_token; }

    // The row and the query head of the tile's slot `own`.
    DEVICE int row(int own, int group) const { return first_row + (first_slot + own) / group; }
    DEVICE int head(int own, int group) const { return blockIdx.y * group + (first_slot + own) % group; }
};

// The arguments of every attention kernel. Without `visible` every slot sees all of its tile's tokens. `scale` includes
// log2(e).
#define ATTENTION                                                                                                      \
    Values queries, int query_stride, const stored *pages, offset page_stride, const Tile *tiles,                      \
        const unsigned *tables, const uint2 *visible, int group, int size, float scale, Values out, int out_stride
