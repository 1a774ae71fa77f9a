// The part of the bridge that joins ranks and hooks into autograd, compiled together like that in
// local.cpp.
#include "gate.cpp"
#include "group.cpp"
#include "nccl.cpp"
#include "reducer.cpp"
#include "store.cpp"
