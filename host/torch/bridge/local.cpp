// The part of the bridge that one rank needs. Its files are compiled together, because nearly all
// of the time goes into their common headers.
#include "allocator.cpp"
#include "ops.cpp"
#include "optimizers.cpp"
#include "state.cpp"
#include "transfer.cpp"
#include "version.cpp"
