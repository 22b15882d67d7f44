/* Addressing. A group of indices is counted through as one number, whose digits are the indices or
 * parts of them. An element's offset is then a sum with one term from each of its groups. */

/* These arguments change from call to call. */
struct Call {
    const TypeOfA *a;
    const TypeOfB *b;
    TypeOfC *c;
    int conjugates[2];
    alignas(16) Sum alpha;
    alignas(16) Sum beta;
    alignas(16) const void *extras[6]; /* what the epilogue reads */
    unsigned char absent; /* a bit for the sum and one for each extra, set if the call lacks it */
};

/* Beside A, B and C, an index moves through each tensor of the epilogue, and along each axis of A
 * and of B that a padded window can leave. */
static constexpr int FIRST_EXTRA = 3, FIRST_BOUND = FIRST_EXTRA + EXTRAS;
static constexpr int OFFSETS = FIRST_BOUND + BOUNDS_OF_A + BOUNDS_OF_B;

struct Bound {
    Index start, extent;
};

static DEVICE bool is_within(Index position, const Bound &bound) {
    if constexpr (sizeof(Index) == 8)
        return (unsigned long long)(position + bound.start) < bound.extent;
    else return (unsigned)(position + bound.start) < (unsigned)bound.extent;
}

/* Division by multiplying (Granlund and Montgomery, 1994), for numbers below 2^31. */
struct Divisor {
    Index value, multiplier, shift;
};

template <class Integer> struct Division {
    Integer quot, rem;
};

template <class Integer> static DEVICE Division<Integer> divide(Integer number, const Divisor &by) {
    if constexpr (sizeof(Integer) == 8) {
        const Integer quot = number / by.value;
        return {quot, Integer(number - quot * by.value)};
    } else {
        const Integer quot = (multiply_high(number, by.multiplier) + number) >> by.shift;
        return {quot, Integer(number - quot * by.value)};
    }
}

/* Digits may count past the end of an index that they split or pad. A group can have two such
 * indices, and a digit's weights say how far it moves each. */
struct Digit {
    Divisor radix;
    Index strides[OFFSETS], weights[2];
};

struct Group {
    Index first_digit, digit_count, size;
    Index limits[2];
};

struct Location {
    Index offsets[OFFSETS];
    Index remaining[2]; /* how many values are left of each of those two indices */
};

static DEVICE Location locate(const Digit *digits, const Group &group, Index position) {
    Location at = {{}, {position < group.size ? group.limits[0] : 0, group.limits[1]}};
    UNROLL_BY(HAS_FIXED_SHAPE ? DIGITS : 1) for (int i = 0; i < group.digit_count; i++) {
        const Digit &digit = digits[group.first_digit + i];
        const auto [rest, value] = divide(position, digit.radix);
        UNROLL for (int t = 0; t < OFFSETS; t++) at.offsets[t] += value * digit.strides[t];
        UNROLL for (int g = 0; g < 2; g++) at.remaining[g] -= value * digit.weights[g];
        position = rest;
    }
    return at;
}

static DEVICE bool is_inside(const Location &at) {
    return at.remaining[0] > 0 && at.remaining[1] > 0;
}
