// The gradients are computed in the kernel's own precision.
typedef real num;
#define NUM_IS_DOUBLE DOUBLE
