// The tails are computed in float64, whatever the kernel's precision.
typedef wide num;
#define NUM_IS_DOUBLE 1
