// Makes a model's inputs from the few bytes that describe them: patches from pixels, and angles from positions.

// Block x is a patch, at the row and column `patches[x]` of the grid, and goes to row x of `out`. `pixels` holds the
// grid's rows from `first_row` until `end_row`, as interleaved RGB. They are 8-bit levels, for each of which `levels`
// has a value in each channel, or, without `levels`, the values themselves. A pixel has the values of
// `stored_frames` frames in turn: all of a patch's `frames`, or one that stands for them all.
KERNEL(256) cut_patches(const void* pixels, int pixel_width, unsigned first_row, unsigned end_row, const uint2* patches,
                        int side, int frames, int stored_frames, const float* levels, Values out) {
    const uint2 patch = patches[blockIdx.x];
    const bool is_blank = patch.x == ZERO_ROW;
    if (!is_blank && (patch.x < first_row || patch.x >= end_row)) return;
    const int area = side * side;
    const offset corner = ((offset)(patch.x - first_row) * pixel_width + patch.y) * side;
    FOR_EACH_IN_BLOCK(index, area) {
        for (int channel = 0; channel < 3; channel++) {
            offset pixel = corner + (offset)(index / side) * pixel_width + index % side;
            offset first_frame = ((offset)blockIdx.x * 3 + channel) * frames;
            // Unrolled, this loop of one or two rounds would spill registers.
            _Pragma("unroll 1") for (int frame = 0; frame < frames; frame++) {
                offset at = (pixel * stored_frames + frame % stored_frames) * 3 + channel;
                float value = is_blank ? 0.0f
                              : levels ? levels[256 * channel + ((const unsigned char*)pixels)[at]]
                                       : ((const float*)pixels)[at];
                out.set((first_frame + frame) * area + index, value);
            }
        }
    }
}

struct Frequency {
    float radians;
    unsigned axis;
};

struct Position {
    unsigned axes[3];
    // Which of the sets of frequencies applies.
    unsigned set;
};

// Block x is a row, which gets its cosines and then its sines.
KERNEL(256) compute_angles(const Position* positions, const Frequency* frequencies, int pairs, float amplitude,
                           Values out) {
    const Position* position = positions + blockIdx.x;
    FOR_EACH_IN_BLOCK(pair, pairs) {
        Frequency frequency = frequencies[position->set * pairs + pair];
        // The product is rounded to f32, as in `transformers`. Whole turns are then taken out without further loss.
        float angle = position->axes[frequency.axis] * frequency.radians;
        double turns = angle * 0.15915494309189535;
        float sine, cosine;
        sincospif((float)(2.0 * (turns - rint(turns))), &sine, &cosine);
        // A pair that does not turn is outside the rotary part of its head, and is not scaled either.
        float factor = frequency.radians == 0.0f ? 1.0f : amplitude;
        out.set((offset)blockIdx.x * 2 * pairs + pair, cosine * factor);
        out.set((offset)blockIdx.x * 2 * pairs + pairs + pair, sine * factor);
    }
}
