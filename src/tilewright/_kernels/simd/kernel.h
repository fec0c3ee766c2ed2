// All that an op's cpu.cpp includes. The build compiles that file once for each instruction set, with
// TW_ISA naming the namespace.
#pragma once

#include "export.h"
#include "functions.h"
#include "loops.h"
