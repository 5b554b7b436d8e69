// What nearly every test includes, compiled once.
#pragma once

#include "support/process.h"
#include "support/training.h"
