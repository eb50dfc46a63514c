import pytest
import torch

from tests.flash_attn.formula import SIZE, assert_near, attend, draw, ints
from tilewise.flash_attn import bert_padding, flash_attn_varlen_qkvpacked_func
from tilewise.flash_attn.bert_padding import index_first_axis, pad_input, unpad_input

MASK = [[0, 1, 1, 0], [0, 0, 0, 0], [1, 0, 1, 1]]


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_a_padded_batch_trains_through_the_packed_form(dtype):
    qkv, mask = draw(3, 4, 3, 2, SIZE).requires_grad_(), ints(MASK).bool()
    rows, indices, cu_seqlens, longest, used = unpad_input(qkv, mask.to(dtype))
    assert (indices.tolist(), cu_seqlens.tolist()) == ([1, 2, 8, 10, 11], [0, 2, 2, 5])
    assert (type(longest), longest, used.tolist()) == (int, 3, [2, 0, 3])
    assert (indices.dtype, cu_seqlens.dtype, used.dtype) == (torch.int64, torch.int32, torch.int32)

    out = pad_input(flash_attn_varlen_qkvpacked_func(rows, cu_seqlens, longest), indices, 3, 4)
    expected = torch.zeros_like(out, dtype=torch.float64)
    for i in range(3):
        expected[i, mask[i]] = attend(*qkv[i, mask[i]].unbind(1))[0]
    assert_near(out, expected)
    assert_near(*(torch.autograd.grad(y.square().sum(), qkv)[0] for y in (out, expected)))


def test_unused_slots_are_packed_and_not_counted():
    unused = ints([[0, 0, 0, 1], [1, 0, 0, 0], [0, 0, 0, 0]])
    values, _, cu_seqlens, longest, used = unpad_input(
        ints(range(12)).view(3, 4), ints(MASK), unused
    )
    assert values.tolist() == [1, 2, 3, 4, 8, 10, 11]
    assert (cu_seqlens.tolist(), longest, used.tolist()) == ([0, 3, 4, 7], 3, [2, 0, 3])


def test_rows_of_several_sequences_are_split():
    x, unpad = ints(range(8)).view(2, 4), bert_padding.unpad_input_for_concatenated_sequences
    values, indices, cu_seqlens, longest = unpad(x, ints([[1, 2, 0, 0], [4, 0, 0, 0]]))
    assert values.tolist() == indices.tolist() == [0, 1, 2, 4, 5, 6, 7]
    assert (cu_seqlens.tolist(), longest) == ([0, 1, 3, 7], 4)
    with pytest.raises(ValueError, match="fit rows of 4"):
        unpad(x, ints([[3, 2, 0, 0], [4, 0, 0, 0]]))


def test_a_row_taken_twice_gets_both_gradients():
    x = draw(3, 2).requires_grad_()
    index_first_axis(x, ints([2, 0, 2])).sum().backward()
    assert x.grad[:, 0].tolist() == [1, 0, 2]


def test_a_mask_of_another_shape_is_refused():
    with pytest.raises(ValueError, match="attention_mask"):
        unpad_input(draw(3, 5, 2), ints(MASK))
