"""Scalar functions at awkward points, each with its gradients worked out by hand."""

from math import e, inf, log, nan, sqrt

import numpy as np

from tinygrad_bp import logsumexp, op

CASES = {}  # name: (function, inputs, gradients)


def arr(values):
    return np.array(values, dtype=float)


def case(*inputs, expected):
    def register(f):
        CASES[f.__name__] = (f, inputs, tuple(map(arr, expected)))
        return f

    return register


# Indexing


@case(arr([1, 2, 3]), expected=[[1011, 0, 100]])
def index_repeated(x):
    return np.sum(x[np.array([0, 0, 2, 0])] * arr([1, 10, 100, 1000]))


@case(arr([1, 2, 3, 4, 5]), expected=[[3, 0, 2, 0, 1]])
def slice_negative_step(x):
    return np.sum(x[::-2] * arr([1, 2, 3]))


@case(arr([-1, 2, 0, 3]), expected=[[0, 4, 0, 6]])
def mask_from_comparison(x):
    return np.sum(x[x > 0] ** 2)


# Shapes and broadcasting


@case(arr([[1], [2]]), arr([3, 4, 5]), expected=[[[12], [12]], [3, 3, 3]])
def broadcast_both_ways(a, b):
    return np.sum(a * b)


@case(np.zeros((0, 2)), arr([1, 2]), expected=[np.zeros((0, 2)), [2, 4]])
def broadcast_over_empty_axis(x, b):
    return np.sum(x + b) + np.sum(b * b)


@case(arr(3), expected=[7])
def zero_dim_new_axis(x):
    return np.sum(x[None] * x) + x[()]


@case(np.ones((2, 3, 2)), expected=[[[[1, 1], [2, 2], [3, 3]]] * 2])
def mean_tuple_axes_keepdims(x):
    return np.sum(np.mean(x, axis=(0, -1), keepdims=True) * arr([[[4], [8], [12]]]))


# y[k, i, j] = x[i, j, k], so the gradient at [i, j, k] is the weight 4k + 2i + j.
@case(np.ones((2, 2, 2)), expected=[[[[0, 4], [1, 5]], [[2, 6], [3, 7]]]])
def transpose_negative_axes(x):
    return np.sum(np.transpose(x, (-1, 0, 1)) * np.arange(8.0).reshape(2, 2, 2))


@case(arr([1, 2]), expected=[[2 + 4 * 2, 3 + 5 * 4]])
def concatenate_with_constant(x):
    return np.sum(np.concatenate([arr([9]), x, x * x]) * arr([1, 2, 3, 4, 5]))


# Products


@case(
    arr([1, 2]),
    arr([[1, 2, 3], [4, 5, 6]]),
    arr([1, 0, -1]),
    expected=[[-2, -2], [[1, 0, -1], [2, 0, -2]], [9, 12, 15]],
)
def matmul_vector_matrix_vector(u, m, v):
    return u @ m @ v


# a gets the row sums of b; b gets the column sums of a over the whole batch.
@case(
    np.arange(8.0).reshape(2, 2, 2),
    arr([[1, 2, 3], [4, 5, 6]]),
    expected=[[[[6, 15]] * 2] * 2, [[12] * 3, [16] * 3]],
)
def matmul_batch_by_matrix(a, b):
    return np.sum(a @ b)


@case(arr([[1, 2], [3, 4]]), expected=[[[1, 0], [0, 1]]])
def einsum_trace(a):
    return np.einsum("ii->", a)


@case(arr([1, 2, 3]), arr([5]), expected=[[5, 5, 5], [6]])
def einsum_size_one_axis(x, y):
    return np.einsum("i,i->", x, y)


# Powers


@case(arr([0, 3]), expected=[[0, 6]])
def powers_zero_and_two_at_zero(x):
    return np.sum(x**0 + x**2)


# 0**y is constant for y > 0.
@case(2.0, expected=[0])
def zero_to_a_power(y):
    return 0.0**y


@case(arr([-2, -1]), expected=[[12, 3]])
def negative_base_cubed(x):
    return np.sum(x**3)


@case(arr([0, 3]), expected=[[log(2), 8 * log(2)]])
def two_to_a_power(x):
    return np.sum(2**x)


# Operators and graph structure


@case(arr([1, 2]), expected=[[-1 - 4 + 3, -1 - 2 + 3]])
def numpy_on_the_left(x):
    return np.sum((arr([5, 6]) - x) + arr([4, 8]) / x + np.float64(3) * x)


# f = (2x)**2 + 2x
@case(3.0, expected=[26])
def node_used_twice(x):
    h = x + x
    return h * h + h


# f = sum(exp(x) + x)
@case(arr([0, 1]), expected=[[2, e + 1]])
def add_in_place_on_intermediate(x):
    h = np.exp(x)
    h += x
    return np.sum(h)


@case(np.array([1, 2, 3]), expected=[[0.25, 0.5, 0.75]])
def integer_input(x):
    return np.sum(x * x) / 8


@case(arr([1, 2]), arr([[3, 4, 5]]), expected=[[2, 4], [[0, 0, 0]]])
def unused_input(x, unused):
    return np.sum(x * x)


# Reductions


@case(arr([2, 0, 5]), expected=[[0, 10, 0]])
def prod_one_zero(x):
    return np.prod(x)


# d var = 2 (x - mean) / (n - 1), with mean 3 and var 7.
@case(arr([1, 2, 6]), expected=[arr([-2, -1, 3]) * (1 + 1 / (2 * sqrt(7)))])
def var_and_std_ddof(x):
    return np.var(x, ddof=1) + np.std(x, ddof=1)


@case(arr([[1, 2, 3], [4, 5, 6]]), expected=[[[6, 5, 3], [15, 11, 6]]])
def cumsum_negative_axis(x):
    return np.sum(np.cumsum(x, axis=-1) * arr([[1, 2, 3], [4, 5, 6]]))


@case(arr([3, 1, 2]), expected=[[100, 1, 10]])
def sort_vector(x):
    return np.sum(np.sort(x) * arr([1, 10, 100]))


# Kinks and branches


@case(arr([5, 1, 5, 5]), expected=[[1 / 3, 0, 1 / 3, 1 / 3]])
def max_tie(x):
    return np.max(x)


@case(arr([1, 2, 3]), arr([2, 2, 2]), expected=[[0, 0.5, 1], [1, 0.5, 0]])
def maximum_tie(a, b):
    return np.sum(np.maximum(a, b))


@case(arr([-2, 0, 3]), expected=[[-1, 0, 1]])
def abs_at_zero(x):
    return np.sum(np.abs(x))


@case(arr([-3, 0.5, 4]), expected=[[0, 1, 0]])
def clip_inside_and_outside(x):
    return np.sum(np.clip(x, -1, 1))


@case(arr([-4, 0, 9]), expected=[[0, 0, 1 / 6]])
def where_guards_sqrt(x):
    return np.sum(np.where(x > 0, np.sqrt(x), 0.0))


# Saturation


@case(arr([-800, 0, 800]), expected=[[0, 1, 0]])
def tanh_saturated(x):
    return np.sum(np.tanh(x))


@case(arr([-800, 0, 800]), expected=[[0, 0.5, 1]])
def logaddexp_saturated(x):
    return np.sum(np.logaddexp(0.0, x))


# Linear algebra


@case(np.zeros(3), expected=[[0, 0, 0]])
def norm_at_zero(x):
    return np.linalg.norm(x)


# With y = solve(a, b) = (1, 2) and z = solve(a.T, ones) = (1/2, 1/8),
# b gets z and a gets -outer(z, y).
@case(
    arr([[2, 1], [0, 4]]),
    arr([4, 8]),
    expected=[[[-0.5, -1], [-0.125, -0.25]], [0.5, 0.125]],
)
def solve_vector(a, b):
    return np.sum(np.linalg.solve(a, b))


# The gradient of det is the cofactor matrix, singular or not.
@case(arr([[1, 2], [3, 6]]), expected=[[[6, -3], [-2, 1]]])
def det_singular(a):
    return np.linalg.det(a)


# The gradient of log|det a| is inv(a).T.
@case(arr([[1, 2], [3, 4]]), expected=[[[-2, 1.5], [1, -0.5]]])
def slogdet_negative_determinant(a):
    return np.linalg.slogdet(a)[1]


@case(arr([[1, 2, 3], [2, 4, 6], [1, 0, 1]]), expected=[[[4, 4, -4], [-2, -2, 2], [0, 0, 0]]])
def det_of_rank_two(a):
    return np.linalg.det(a)


@case(arr([[[0, 0], [0, 0]], [[1, 2], [3, 4]]]), expected=[[[[0, 0], [0, 0]], [[4, -3], [-2, 1]]]])
def det_of_a_stack_with_a_singular_member(a):
    return np.sum(np.linalg.det(a))


@case(arr([[0, 0], [3, 4]]), expected=[[[0, 0], [0.6 + 0.6 + 1, 0.8 + 0.8 + 1]]])
def norms_with_a_zero_row(x):
    lengths = np.linalg.norm(x, axis=1) + np.hypot(x[:, 0], x[:, 1]) + np.linalg.norm(x, 1, 1)
    return np.sum(lengths)


@case(arr([2, 2, 2]), expected=[[0, 0, 0]])
def std_of_equal_numbers(x):
    return np.std(x)


# More zeros, ties and infinities


@case(arr([[0, 0, 5], [2, 0, 3], [1, 2, 3]]), expected=[[[0, 0, 0], [0, 6, 0], [6, 3, 2]]])
def prod_with_two_one_and_no_zeros(x):
    return np.sum(np.prod(x, axis=1))


# a + ab + abc + abcd
@case(arr([2, 0, 3, 0]), expected=[[1, 2 + 6, 0, 0]])
def cumprod_through_zeros(x):
    return np.sum(np.cumprod(x))


@case(arr([[1, 1, 2], [3, 0, 3]]), expected=[[[0.5, 0.5, 0], [0, 10, 0]]])
def min_ties_in_one_row(x):
    return np.sum(np.min(x, axis=-1) * arr([1, 10]))


@case(arr([-1, 1]), expected=[[1, 1]])
def maximum_of_a_value_and_itself(x):
    return np.sum(np.maximum(x, x))


@case(arr([0, 0, 0]), expected=[[0, 1, 0]])
def array_of_powers_at_zero(x):
    return np.sum(x ** np.arange(3))


@case(arr([0, 2]), arr([3, 0]), expected=[[0, 0], [0, log(2)]])
def power_of_two_values(x, y):
    return np.sum(x**y)


@case(arr([[1, 2], [3, 4]]), expected=[[[0, 3], [0, 0]]])
def negative_and_positive_index_name_one_place(x):
    return np.sum(x[[0, -2], [1, -1]]) + np.sum(x[[-2]][:, 1])


@case(arr([-inf, -inf, 1]), expected=[[0, 0, 1]])
def logaddexp_of_impossible_events(x):
    return np.logaddexp(np.logaddexp(x[0], x[1]), x[2])


@case(arr([[0, 0], [-inf, -inf]]), expected=[[[0.5, 0.5], [0, 0]]])
def logsumexp_of_an_impossible_row(x):
    return logsumexp(logsumexp(x, axis=1))


# What `where` did not select

FIRST = np.array([True, False])
arccosh = op(lambda g, out, x: g / np.sqrt(x * x - 1))(lambda x: np.arccosh(x))


@case(arr([-1, 0, 1]), expected=[[0, 0, 1]])
def where_guards_a_chain(x):
    return np.sum(np.where(x <= 0, 0.0, np.tanh(np.log(x) / np.sqrt(x))))


@case(arr([0, 2]), 3.0, expected=[[0, -0.75], 0.5])
def where_guards_a_broadcast_quotient(x, a):
    return np.sum(np.where(x != 0, a / x, 0.0))


@case(arr([-4, 0, 4]), expected=[[-0.25, 1, 0.25]])
def where_within_where(x):
    return np.sum(np.where(x > 0, np.sqrt(x), np.where(x < 0, np.sqrt(-x), x)))


@case(arr([0, 800]), expected=[[0.5, 1]])
def where_guards_an_overflow(x):
    return np.sum(np.where(x > 30, x, np.log(1 + np.exp(x))))


@case(arr([1, 1]), expected=[[1, 2]])
def where_guards_missing_rows_of_a_product(w):
    return np.sum(np.where(FIRST, arr([[1, 2], [nan, inf]]) @ w, 0))


@case(arr([[1, 4], [0, -1]]), expected=[[[0.5 + 1 + 0, 0.25 + 0.25 + 0.25], [0, 0]]])
def where_guards_reductions(x):
    roots = np.sqrt(x)
    return np.sum(np.where(FIRST, roots.sum(1) + roots.prod(1) + roots.max(1), 0))


@case(arr([-1, 4]), expected=[[0, 0.25]])
def where_guards_rearrangements(x):
    return np.sum(np.where(FIRST, np.cumsum(np.stack([np.sqrt(x)]).T.ravel()[::-1]), 0))


@case(arr([-1, 0, 4]), expected=[[0, 0, 0.25]])
def where_guards_single_reads(x):
    roots = np.sqrt(x)
    return sum(np.where(x[i] > 0, roots[i], 0) for i in range(3))


@case(arr([[[2, 0], [0, 4]], [[0, 0], [1, 1]]]), expected=[[[[0.5, 0], [0, 0.25]], [[0, 0]] * 2]])
def where_guards_a_singular_matrix(a):
    return np.sum(np.where(FIRST, np.linalg.slogdet(a)[1], 0))


@case(arr([-0.5, 1, 2]), expected=[[0, 0, 1 / sqrt(3)]])
def where_guards_a_users_op(x):
    return np.sum(np.where(x > 1, arccosh(x), 0))


@case(arr([-1, 4]), expected=[[0, 0.25]])
def where_keyword_guards_a_sum(x):
    return np.sum(np.sqrt(x), where=x > 0)


# An overflowed exp


@case(arr([-800, 0, 800]), expected=[[0, 0.25, 0]])
def sigmoid_written_out(x):
    return np.sum(1 / (1 + np.exp(-x)))


@case(arr([-800, 800]), expected=[[0, 1]])
def swish_written_out(x):
    return np.sum(x / (1 + np.exp(-x)))


@case(arr([-2000, 2000]), expected=[[0, 0]])
def other_overflows(x):
    return np.sum(1 / np.cosh(x) + 1 / (1 + 2.0**x) + np.exp(-np.exp(x)) + 1 / (2 + np.expm1(x)))


# Zero times infinity that may hide a slope


@case(arr([0, 1]), expected=[[nan, 1]])
def square_of_a_root(x):
    return np.sum(np.sqrt(x) ** 2)


@case(arr([0, -1]), expected=[[nan, 0]])
def square_of_a_root_that_where_selected(x):
    return np.sum(np.where(x >= 0, np.sqrt(x) ** 2, 0))


@case(0.0, expected=[nan])
def root_that_is_used_beside_where(x):
    root = np.sqrt(x)
    return np.where(x > 0, root, 0) + root * root


@case(800.0, expected=[nan])
def softplus_written_out(x):
    return np.log(1 + np.exp(x))
