//! What `flashweld bench attention` computes for a shape: the output, the gradients, or the output from integers.

use flashweld::{Granularity, Precision, Strategy, Switch};

/// The strategies that `--quantized` compares when it names none.
pub const STRATEGIES: [&str; 15] = [
    "int8",
    "int8/int8",
    "int8-rotated",
    "int8-uncentred",
    "int8-block128",
    "int8-tensor",
    "int8-asymmetric",
    "int8-centred1024",
    "int8/int8/int8",
    "int8-rotated/int4",
    "int4",
    "int4-unrotated",
    "int4-block128",
    "int4-symmetric",
    "int4/int4/int4",
];

#[derive(Clone)]
pub enum Mode {
    Forward,
    Backward {
        one_pass: Switch,
        unordered: bool,
    },
    /// The strategies of the queries, keys and values, with the text that named them.
    Quantized(String, [Option<Strategy>; 3]),
}

impl Mode {
    /// From one strategy for the queries and the keys, or from one for each of two or three operands.
    pub fn quantized(text: &str) -> Result<Self, String> {
        let strategies = match text.split('/').map(strategy).collect::<Result<Vec<_>, _>>()?[..] {
            _ if text == "int8" => [Some(Strategy::INT8_PAIR[0]), Some(Strategy::INT8_PAIR[1]), None],
            [both] => [both, both, None],
            [queries, keys] => [queries, keys, None],
            [queries, keys, values] => [queries, keys, values],
            _ => return Err("there are only queries, keys and values".into()),
        };
        Ok(Self::Quantized(text.into(), strategies))
    }

    /// Its operations, as a multiple of the forward pass's.
    pub fn work(&self) -> f64 {
        if matches!(self, Self::Backward { .. }) { 2.5 } else { 1.0 }
    }

    pub fn strategy(&self) -> Option<&str> {
        if let Self::Quantized(text, _) = self { Some(text) } else { None }
    }

    /// The least cosine to exact attention that a right result has on normal inputs, if anything is quantized.
    pub fn least_cosine(&self) -> Option<f64> {
        let Self::Quantized(_, strategies) = self else { return None };
        Some(if strategies.iter().flatten().all(|each| each.precision == Precision::Int8) { 0.999 } else { 0.9 })
    }
}

/// A default strategy and the changes to it, as in `int4-block64-symmetric`.
fn strategy(text: &str) -> Result<Option<Strategy>, String> {
    let mut words = text.split('-');
    let mut strategy = match words.next() {
        Some("int8") => Strategy::INT8,
        Some("int4") => Strategy::INT4,
        _ if text == "float" => return Ok(None),
        _ => return Err(format!("`{text}` is not `float`, and starts with neither `int8` nor `int4`")),
    };
    for word in words {
        let name = word.trim_end_matches(|letter: char| letter.is_ascii_digit());
        match (word, name, word[name.len()..].parse()) {
            ("tensor", ..) => strategy.granularity = Granularity::Tensor,
            ("symmetric" | "asymmetric", ..) => strategy.symmetric = word == "symmetric",
            ("rotated" | "unrotated", ..) => strategy.rotated = word == "rotated",
            ("uncentred", ..) => strategy.centring = None,
            (_, "block", Ok(tokens)) => strategy.granularity = Granularity::Block(tokens),
            (_, "centred", Ok(tokens)) => strategy.centring = Some(tokens),
            _ => {
                return Err(format!(
                    "`{word}` is not tensor, blockN, (a)symmetric, (un)rotated, uncentred or centredN"
                ));
            }
        }
    }
    Ok(Some(strategy))
}
