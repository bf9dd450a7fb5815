// A chain's random streams. sampler.py declares its state and its vectors.
// In a vector's padding, and past DIM, every element stays zero.

enum { FOR_START, FOR_PROBE, FOR_MOMENTUM, FOR_JITTER, FOR_SUBTREE, FOR_LEAF, PURPOSES };

// A chain may repeat some iterations after the last sync point, and then needs new numbers for them.
FUNCTION int stream_of(const Chain *c, int purpose) { return purpose + PURPOSES * c->sync_point; }

FUNCTION Bits random_bits(const Chain *c, const Settings *s, int purpose, int number) {
    return philox(s->seed, number, stream_of(c, purpose), (u32)c->iteration, c->id);
}
