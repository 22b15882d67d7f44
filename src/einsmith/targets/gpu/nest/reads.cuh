/* What the expressions of a loop nest are made of. */

enum class Reduction { SUM, MAX, MIN, LOGSUMEXP };

DEVICE bool is_within(long long at, long long extent) { return 0 <= at && at < extent; }

DEVICE long long wrapped(long long at, long long period) {
    const long long rest = at % period;
    return rest < 0 ? rest + period : rest;
}

/* An absent tensor reads as zero, and so does a place outside its bounds. */
template <class To, class Stored>
DEVICE To element_of(const void *tensor, long long offset, bool is_inside = true) {
    return tensor && is_inside ? convert<To>(((const Stored *)tensor)[offset]) : To{};
}
