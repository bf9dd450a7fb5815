// Reads tensors of one shape through their strides, and converts between their storage and `real`. See strided.py.
#define R(number) ((real)(number))  // A bare literal would turn float32 arithmetic into float64.

typedef unsigned short f16, bf16;
typedef float f32;
typedef double f64;
typedef int i32;
typedef unsigned char b8;

#define from_f16(x) ((real)float_of_half(x))
#define from_bf16(x) ((real)float_of_bits((u32)(x) << 16))
#define from_f32(x) ((real)(x))
#define from_f64 from_f32
#define from_i64 from_f32
#define from_i32 from_f32
#define from_b8 from_f32

#define to_f16 half_of_float
#define to_f32(x) ((f32)(x))
#define to_f64(x) ((f64)(x))
FUNCTION bf16 to_bf16(float x) {  // Rounds to the nearest, ties to even.
    const u32 bits = bits_of_float(x);
    return x != x ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

#define JOINED(first, second) first##second
#define FROM(storage, x) JOINED(from_, storage)(x)
#define TO(storage, x) JOINED(to_, storage)(x)

// Axis 0 is the fastest. The slowest axis needs no extent.
#define SHAPE_PARAMETERS i64 extent_0, i64 extent_1, i64 extent_2
#define OPERAND(k) \
    GLOBAL const STORAGE_##k *READ_ONLY operand_##k, \
    i64 step_##k##_0, i64 step_##k##_1, i64 step_##k##_2, i64 step_##k##_3

FUNCTION i64 offset_of(u64 index, SHAPE_PARAMETERS, i64 step_0, i64 step_1, i64 step_2, i64 step_3) {
    if (NDIM == 1) return index * step_0;
    const u64 line = index / extent_0, along = (index - line * extent_0) * step_0;
    if (NDIM == 2) return along + line * step_1;
    const u64 plane = line / extent_1, across = along + (line - plane * extent_1) * step_1;
    if (NDIM == 3) return across + plane * step_2;
    return across + plane % extent_2 * step_2 + plane / extent_2 * step_3;
}

// The element of operand k that has this index in row-major order.
#define READ(k, index) \
    FROM(STORAGE_##k, operand_##k[offset_of(index, extent_0, extent_1, extent_2, \
                                            step_##k##_0, step_##k##_1, step_##k##_2, step_##k##_3)])

#if OPERANDS == 1
#define OPERAND_PARAMETERS SHAPE_PARAMETERS, OPERAND(0)
#elif OPERANDS == 2
#define OPERAND_PARAMETERS SHAPE_PARAMETERS, OPERAND(0), OPERAND(1)
#elif OPERANDS == 3
#define OPERAND_PARAMETERS SHAPE_PARAMETERS, OPERAND(0), OPERAND(1), OPERAND(2)
#elif OPERANDS == 4
#define OPERAND_PARAMETERS SHAPE_PARAMETERS, OPERAND(0), OPERAND(1), OPERAND(2), OPERAND(3)
#endif
