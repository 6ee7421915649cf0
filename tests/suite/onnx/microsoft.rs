//! The operators of `com.microsoft`. `bench/operator_models.py` has more of their forms, for ONNX Runtime to judge.

use tilewright::prelude::*;

use super::builder::*;
use super::formula::*;
use crate::harness::assert_mentions;

const BATCH: usize = 2;
const HEADS: usize = 3;
const QUERIES: usize = 5;
const WIDTH: usize = 6;
const HIDDEN: usize = HEADS * WIDTH;

fn microsoft(op: &str, inputs: &str, outputs: &str, attributes: &[Bytes]) -> Bytes {
    node(op, inputs, outputs, &[attributes.concat(), field(7, "com.microsoft")])
}

fn heads() -> Bytes {
    int("num_heads", HEADS as i64)
}

/// `element` takes a part (queries, keys or values) and `[sample, head, position, column]`. `addend` takes
/// `[sample, head, query, key]`.
fn attention(keys: usize, element: impl Fn(usize, [usize; 4]) -> f64, addend: impl Fn([usize; 4]) -> f64) -> Vec<f64> {
    let powers = tabulate([BATCH, HEADS, QUERIES, keys], |[b, h, query, key]| {
        let score = sum(WIDTH, |i| element(0, [b, h, query, i]) * element(1, [b, h, key, i]));
        (score / (WIDTH as f64).sqrt() + addend([b, h, query, key])).exp()
    });
    tabulate([BATCH, QUERIES, HEADS, WIDTH], |[b, query, h, i]| {
        let row = &powers[((b * HEADS + h) * QUERIES + query) * keys..][..keys];
        sum(keys, |key| row[key] * element(2, [b, h, key, i])) / row.iter().sum::<f64>()
    })
}

/// The projection of `x` by `w` and `b`, as `attention` asks for it.
fn projected(data: &[Vec<f64>]) -> impl Fn(usize, [usize; 4]) -> f64 + use<> {
    let all = tabulate([BATCH * QUERIES, 3 * HIDDEN], |[row, column]| {
        data[2][column] + sum(7, |i| data[0][row * 7 + i] * data[1][i * 3 * HIDDEN + column])
    });
    move |part, [b, h, position, i]| all[((b * QUERIES + position) * 3 + part) * HIDDEN + h * WIDTH + i]
}

const PROJECTED: [(&str, &[usize]); 3] = [("x", &[BATCH, QUERIES, 7]), ("w", &[7, 3 * HIDDEN]), ("b", &[3 * HIDDEN])];

#[test]
fn attention_takes_each_form_of_mask() {
    type Sees = fn([usize; 4]) -> bool;
    let square = Vec::from_iter((0..BATCH * 49).map(|index| i64::from(index % 3 != 0)));
    let cases: [(&[i64], &[i64], Sees); 4] = [
        (&[2], &[3, 5], |[b, _, _, key]| key < [3, 5][b]),
        (&[4], &[4, 5, 0, 2], |[b, _, _, key]| [0..4, 2..5][b].contains(&key)),
        (&[2, 5], &[0, 1, 1, 0, 1, 1, 1, 1, 1, 0], |[b, _, _, key]| ![0, 3, 9].contains(&(5 * b + key))),
        (&[2, 1, 7, 7], &square, |[b, _, query, key]| (49 * b + 7 * query + key) % 3 != 0),
    ];
    for ((shape, mask, sees), is_causal) in cases.into_iter().zip([true, false, true, false]) {
        let attributes = [heads(), float("mask_filter_value", -2.0), int("unidirectional", is_causal.into())];
        let parts = [integers("mask", shape, mask), microsoft("Attention", "x,w,b,mask", "y", &attributes)];
        let addend = |index @ [_, _, query, key]: [usize; 4]| match sees(index) {
            _ if is_causal && key > query => f64::NEG_INFINITY,
            true => 0.0,
            false => -2.0,
        };
        check_against(&parts, &PROJECTED, |data| attention(QUERIES, projected(data), addend));
    }
}

#[test]
fn causal_attention_turns_its_heads_after_a_past() {
    const PAST: usize = 2;
    const KEYS: usize = PAST + QUERIES;
    let more: [(&str, &[usize]); 2] = [("past", &[2, BATCH, HEADS, PAST, WIDTH]), ("bias", &[1, HEADS, QUERIES, KEYS])];
    let attributes = [heads(), int("unidirectional", 1), int("do_rotary", 1), int("rotary_embedding_dim", 4)];
    let parts = [microsoft("Attention", "x,w,b,,past,bias", "y,present", &attributes)];
    check_against(&parts, &[&PROJECTED[..], &more].concat(), |data| {
        let plain = projected(data);
        let turned = |part: usize, [b, h, position, i]: [usize; 4]| {
            let own = |i: usize| plain(part, [b, h, position, i]);
            let (sin, cos) = ((PAST + position) as f64 * [1.0, 0.01][i % 2]).sin_cos();
            match i {
                0 | 1 if part < 2 => own(i) * cos - own(i + 2) * sin,
                2 | 3 if part < 2 => own(i) * cos + own(i - 2) * sin,
                _ => own(i),
            }
        };
        let element = |part: usize, [b, h, position, i]: [usize; 4]| match part {
            0 => turned(0, [b, h, position, i]),
            _ if position < PAST => data[3][((((part - 1) * BATCH + b) * HEADS + h) * PAST + position) * WIDTH + i],
            _ => turned(part, [b, h, position - PAST, i]),
        };
        attention(KEYS, element, |[_, h, query, key]| {
            if key > PAST + query { f64::NEG_INFINITY } else { data[4][(h * QUERIES + query) * KEYS + key] }
        })
    });
}

#[test]
fn multi_head_attention_takes_each_packing() {
    let bias: (&str, &[usize]) = ("b", &[3 * HIDDEN]);
    let query: (&str, &[usize]) = ("q", &[BATCH, QUERIES, HIDDEN]);
    let packed = |parts: usize, positions: usize, part: usize, [b, h, position, i]: [usize; 4]| {
        (((b * positions + position) * HEADS + h) * parts + part) * WIDTH + i
    };
    let shift = |data: &[Vec<f64>], part: usize, [_, h, _, i]: [usize; 4]| data[0][part * HIDDEN + h * WIDTH + i];
    let node = |inputs: &str| [microsoft("MultiHeadAttention", inputs, "y", &[heads()])];

    check_against(&node("qkv,,,b"), &[bias, ("qkv", &[BATCH, QUERIES, HEADS, 3, WIDTH])], |data| {
        attention(QUERIES, |part, at| data[1][packed(3, QUERIES, part, at)] + shift(data, part, at), |_| 0.0)
    });
    check_against(&node("q,kv,,b"), &[bias, query, ("kv", &[BATCH, 7, HEADS, 2, WIDTH])], |data| {
        let own =
            |part, at| if part == 0 { data[1][packed(1, QUERIES, 0, at)] } else { data[2][packed(2, 7, part - 1, at)] };
        attention(7, |part, at| own(part, at) + shift(data, part, at), |_| 0.0)
    });
    let cached = [BATCH, HEADS, 7, WIDTH];
    check_against(&node("q,k,v,b"), &[bias, query, ("k", &cached), ("v", &cached)], |data| {
        let element = |part: usize, at @ [b, h, position, i]: [usize; 4]| match part {
            0 => data[1][packed(1, QUERIES, 0, at)] + shift(data, 0, at),
            _ => data[1 + part][((b * HEADS + h) * 7 + position) * WIDTH + i],
        };
        attention(7, element, |_| 0.0)
    });
}

#[test]
fn rotary_embedding_counts_from_one_position() {
    let inputs: [(&str, &[usize]); 3] = [("x", &[BATCH, QUERIES, HIDDEN]), ("cos", &[9, 3]), ("sin", &[9, 3])];
    let node = microsoft("RotaryEmbedding", "x,first,cos,sin", "y", &[int("interleaved", 1)]);
    check_against(&[integers("first", &[1], &[3]), node], &inputs, |data| {
        tabulate([BATCH, QUERIES, HEADS, 3, 2], |[b, position, h, pair, side]| {
            let x = &data[0][(b * QUERIES + position) * HIDDEN + h * WIDTH + 2 * pair..];
            let [cos, sin] = [1, 2].map(|table| data[table][(3 + position) * 3 + pair]);
            [x[0] * cos - x[1] * sin, x[1] * cos + x[0] * sin][side]
        })
    });
}

#[test]
fn relative_positions_fall_into_buckets() {
    // By the distance, with 8 buckets for one side, and with 4 for each.
    let one_sided = [0, 1, 2, 3, 4, 4, 5, 5, 6, 6, 6, 7, 7];
    let two_sided = [0, 1, 2, 2, 2, 2, 3, 3, 3, 3, 3, 3, 3];
    for is_bidirectional in [false, true] {
        let attributes = [int("max_distance", 15), int("is_bidirectional", is_bidirectional.into())];
        let parts = [integers("n", &[], &[13]), microsoft("RelativePositionBias", "table,n,n", "y", &attributes)];
        check_against(&parts, &[("table", &[8, 2])], |data| {
            tabulate([2, 13, 13], |[head, query, key]| match is_bidirectional {
                true => data[0][8 * head + 4 * usize::from(key > query) + two_sided[query.abs_diff(key)]],
                false => data[0][8 * head + one_sided[query.saturating_sub(key)]],
            })
        });
    }
}

/// The norm of each row, with an epsilon of 0.25. Without a shift it is RMS norm.
fn norm(x: &[f64], scale: &[f64], shift: Option<&[f64]>) -> Vec<f64> {
    let length = scale.len();
    tabulate([x.len() / length, length], |[row, column]| {
        let row = &x[row * length..][..length];
        let mean = shift.map_or(0.0, |_| sum(length, |i| row[i]) / length as f64);
        let variance = sum(length, |i| (row[i] - mean).powi(2)) / length as f64;
        (row[column] - mean) / (variance + 0.25).sqrt() * scale[column] + shift.map_or(0.0, |shift| shift[column])
    })
}

#[test]
fn skip_norms_give_their_sums_too() {
    let inputs: [(&str, &[usize]); 5] =
        [("x", &[2, 3, 19]), ("skip", &[3, 19]), ("bias", &[19]), ("scale", &[19]), ("shift", &[19])];
    for (op, names, count) in [
        ("SkipLayerNormalization", "x,skip,scale,shift,bias", 5),
        ("SkipSimplifiedLayerNormalization", "x,skip,scale,bias", 4),
    ] {
        let parts = [microsoft(op, names, "normal,,,sum", &[float("epsilon", 0.25)]), nodes(&["y = Mul normal,sum"])];
        check_against(&parts, &inputs[..count], |data| {
            let sums = tabulate([114], |[i]| data[0][i] + data[1][i % 57] + data[2][i % 19]);
            let normal = norm(&sums, &data[3], data.get(4).map(Vec::as_slice));
            tabulate([114], |[i]| normal[i] * sums[i])
        });
    }
}

#[test]
fn embeddings_are_summed_and_their_indices_checked() {
    let inputs: [(&str, &[usize]); 5] =
        [("words", &[4, 19]), ("places", &[5, 19]), ("kinds", &[2, 19]), ("scale", &[19]), ("shift", &[19])];
    let segments = [0, 0, 1, 0, 1, 1];
    let parts = |tokens: &[i64]| {
        let names = "tokens,segments,words,places,kinds,scale,shift";
        let node = microsoft("EmbedLayerNormalization", names, "y", &[float("epsilon", 0.25)]);
        [integers("tokens", &[2, 3], tokens), integers("segments", &[2, 3], &segments), node]
    };
    let tokens = [3, 0, 3, 1, 2, 3];
    check_against(&parts(&tokens), &inputs, |data| {
        let sums = tabulate([6, 19], |[token, i]| {
            let rows = [tokens[token] as usize, token % 3, segments[token] as usize];
            sum(3, |table| data[table][rows[table] * 19 + i])
        });
        norm(&sums, &data[3], Some(&data[4]))
    });
    let given = Vec::from_iter(inputs.iter().map(|&(name, shape)| (name, shape, &[][..])));
    let model = with_inputs(&parts(&[3, 0, -1, 1, 2, 3]), &given);
    let mut session = model.inference().build(&Options::new()).unwrap().start().unwrap();
    inputs.iter().for_each(|(name, shape)| write(&mut session, name, &noise(shape.iter().product(), 0)));
    assert_mentions(&finish::<f32>(&mut session).unwrap_err().to_string(), &["holds -1", "4 rows"]);
}

fn gelu(x: f64) -> f64 {
    // The Taylor series of the normal distribution's integral.
    let terms = (0..40).scan(x, |power, n| {
        let term = *power / f64::from(2 * n + 1);
        *power *= -x * x / f64::from(2 * n + 2);
        Some(term)
    });
    x * (0.5 + terms.sum::<f64>() / std::f64::consts::TAU.sqrt())
}

#[test]
fn the_gelu_family_follows_its_formulas() {
    let inputs: [(&str, &[usize]); 3] = [("x", &[1, 3, 38]), ("b", &[38]), ("skip", &[1, 3, 38])];
    let biased = |data: &[Vec<f64>], i: usize| data[0][i] + data[1][i % 38];
    let fast = |x: f64| x / 2.0 * (1.0 + (0.797_884_560_8 * (x + 0.044_715 * x * x * x)).tanh());
    let node = |op: &str, inputs: &str| [microsoft(op, inputs, "y", &[])];
    check_against(&node("Gelu", "x"), &inputs[..1], |data| tabulate([114], |[i]| gelu(data[0][i])));
    check_against(&node("QuickGelu", "x"), &inputs[..1], |data| {
        data[0].iter().map(|x| x / (1.0 + (-1.702 * x).exp())).collect()
    });
    check_against(&node("BiasGelu", "x,b"), &inputs[..2], |data| tabulate([114], |[i]| gelu(biased(data, i))));
    check_against(&node("FastGelu", "x,b"), &inputs[..2], |data| tabulate([114], |[i]| fast(biased(data, i))));
    check_against(&node("BiasAdd", "x,b,skip"), &inputs, |data| tabulate([114], |[i]| biased(data, i) + data[2][i]));
    check_against(&node("BiasSplitGelu", "x,b"), &inputs[..2], |data| {
        tabulate([3, 19], |[row, i]| biased(data, 38 * row + i) * gelu(biased(data, 38 * row + 19 + i)))
    });
}

#[test]
fn fused_products_have_gradients() {
    let attributes = [int("transA", 1), int("transBatchA", 1), int("transB", 1), float("alpha", 0.5)];
    let parts = [microsoft("FusedMatMul", "a,b", "y", &attributes)];
    check_against(&parts, &[("a", &[7, 2, 5]), ("b", &[2, 3, 7])], |data| {
        tabulate([2, 5, 3], |[n, row, column]| {
            0.5 * sum(7, |i| data[0][(i * 2 + n) * 5 + row] * data[1][(n * 3 + column) * 7 + i])
        })
    });
    let parts = [microsoft("FusedGemm", "a,b,c", "y", &[text("activation", "Tanh")])];
    check_against(&parts, &[("a", &[5, 7]), ("b", &[7, 3]), ("c", &[3])], |data| {
        tabulate([5, 3], |[row, column]| {
            (data[2][column] + sum(7, |i| data[0][row * 7 + i] * data[1][i * 3 + column])).tanh()
        })
    });
    let attributes = [text("activation", "Clip"), float_list("activation_params", &[-0.5, 1.0])];
    let inputs: [(&str, &[usize]); 4] = [("x", &[1, 3, 9]), ("w", &[5, 3, 2]), ("b", &[5]), ("z", &[1, 5, 8])];
    check_against(&[microsoft("FusedConv", "x,w,b,z", "y", &attributes)], &inputs, |data| {
        tabulate([5, 8], |[filter, at]| {
            let product = sum(6, |i| data[0][i / 2 * 9 + at + i % 2] * data[1][filter * 6 + i]);
            (product + data[2][filter] + data[3][filter * 8 + at]).clamp(-0.5, 1.0)
        })
    });
}

#[test]
fn forms_that_are_not_computed_are_refused() {
    let refused = |op: &str, names: &str, attributes: &[Bytes], expected: &[&str]| {
        let more: [(&str, &[usize]); 3] =
            [("q", &[BATCH, QUERIES, HIDDEN]), ("table", &[9, 2]), ("kernel", &[1, 5, 1])];
        let parts =
            [integers("three", &[3], &[1; 3]), integers("one", &[1], &[0]), microsoft(op, names, "y", attributes)];
        assert_mentions(&refusal_of(&parts, &[&PROJECTED[..], &more].concat()), expected);
    };
    refused("Attention", "x,w,b", &[], &["lacks `num_heads`"]);
    refused("Attention", "x,w,b", &[int("num_heads", 4)], &["4 equal parts"]);
    refused("Attention", "x,w,b,three", &[heads()], &["the mask is i64 [3]", "[2, 5, 5]"]);
    refused("Attention", "x,w,b", &[heads(), ints("qkv_hidden_sizes", &[6, 12, 36])], &["54 columns", "[6, 12, 36]"]);
    refused("Attention", "x,w,b", &[heads(), int("past_present_share_buffer", 1)], &["shares a buffer"]);
    refused("Attention", "x,w,b", &[heads(), int("window", 1)], &["the attribute `window`"]);
    refused("MultiHeadAttention", "q,q,q,,,,,,one", &[heads()], &["shares a buffer"]);
    refused("MultiHeadAttention", "q,q,q,,,,q", &[heads()], &["both past keys and past values"]);
    refused("MultiHeadAttention", "q", &[heads()], &["rank 5", "[2, 5, 18]"]);
    refused("RotaryEmbedding", "q,one,table,table", &[float("scale", 2.0)], &["`scale` is 2"]);
    refused("RotaryEmbedding", "q,one,table,table", &[heads()], &["[9, 3]", "[9, 2]"]);
    refused("SkipLayerNormalization", "q,q,b", &[], &["[18]", "[54]"]);
    refused("FusedConv", "x,kernel", &[text("activation", "Clip")], &["Clip takes 2"]);
    refused("FusedConv", "x,kernel", &[text("activation", "Wave")], &["no activation \"Wave\""]);
    refused("Relu", "x", &[], &["not supported: com.microsoft.Relu"]);
}

#[test]
fn group_query_attention_puts_each_sequence_after_its_own_past() {
    // The first sequence has four positions before the queries, and the second has one.
    const STARTS: [usize; 2] = [4, 1];
    let shapes: [(&str, &[usize]); 5] = [
        ("q", &[BATCH, QUERIES, HIDDEN]),
        ("k", &[BATCH, QUERIES, WIDTH]),
        ("v", &[BATCH, QUERIES, WIDTH]),
        ("past_k", &[BATCH, 1, 4, WIDTH]),
        ("past_v", &[BATCH, 1, 4, WIDTH]),
    ];
    // A cap that no score comes near takes the other path, and changes nothing.
    for cap in [0.0, 1e4] {
        let attributes = [heads(), int("kv_num_heads", 1), int("local_window_size", 6), float("softcap", cap)];
        let parts = [
            integers("last", &[2], &[8, 5]),
            integers("all", &[], &[9]),
            microsoft("GroupQueryAttention", "q,k,v,past_k,past_v,last,all", "y", &attributes),
        ];
        check_against(&parts, &shapes, |data| {
            let element = |part: usize, [b, h, position, i]: [usize; 4]| match position.checked_sub(STARTS[b]) {
                _ if part == 0 => data[0][(b * QUERIES + position) * HIDDEN + h * WIDTH + i],
                None => data[2 + part][(b * 4 + position) * WIDTH + i],
                Some(new) => data[part][(b * QUERIES + new.min(QUERIES - 1)) * WIDTH + i],
            };
            attention(
                9,
                element,
                |[b, _, query, key]| {
                    if (key..key + 6).contains(&(STARTS[b] + query)) { 0.0 } else { f64::NEG_INFINITY }
                },
            )
        });
    }
}
