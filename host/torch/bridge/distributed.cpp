// The part of the bridge that joins ranks, compiled together like that in local.cpp.
#include "group.cpp"
#include "nccl.cpp"
#include "reducer.cpp"
#include "store.cpp"
