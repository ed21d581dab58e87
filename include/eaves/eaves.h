#pragma once

#include "eaves/blas.h"
#include "eaves/decoder.h"
#include "eaves/device.h"
#include "eaves/dtype.h"
#include "eaves/error.h"
#include "eaves/move.h"
#include "eaves/rope.h"
#include "eaves/rope_frequencies.h"
#include "eaves/softmax.h"
#include "eaves/sum.h"
#include "eaves/system.h"
#include "eaves/view.h"
