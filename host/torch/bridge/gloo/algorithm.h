#include "gloo.h"
