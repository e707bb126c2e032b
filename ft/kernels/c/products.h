/* Matrix products. Each makes `out` `scale` times the product, or with `adds` adds that. The factors have one type. */

#pragma once

#include "typed.h"

#define THIN 64

/* `a @ b`, by whichever of the kernels below suits the shapes and strides. */
void multiply(Matrix a, Matrix b, Matrix out, long rows, long columns, long depth, double scale, long adds);

/* `a @ b`, for any strides. */
static void multiply_in_blocks(Matrix a, Matrix b, Matrix out, long rows, long columns, long depth, float scale, int adds);

/* `x @ weight.T`. `out` has their type. */
static void multiply_few_rows(Typed x, Typed weight, Typed out, long rows, long outputs, long depth, float scale, int adds);

/* `wide.T @ thin`. The rows of `wide` are in one piece and whole vectors long, and those of `thin` at most THIN. */
static void sum_outer_products(Matrix wide, Matrix thin, Matrix out, long tokens, long width, long ranks, float scale, int adds);
