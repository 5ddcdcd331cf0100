//! ggml's file formats, read one weight at a time. Nothing here is shared with the repacking that it checks.

use flashweld::{WeightType, bf16, f16};

const IQ4_VALUES: [f64; 16] =
    [-127.0, -104.0, -83.0, -65.0, -49.0, -35.0, -22.0, -10.0, 1.0, 13.0, 25.0, 38.0, 53.0, 69.0, 89.0, 113.0];

/// A float of a sign, two bits of exponent and one of mantissa.
fn e2m1(code: usize) -> f64 {
    let (exponent, fraction) = (code as i32 >> 1 & 3, (code & 1) as f64 / 2.0);
    let size = if exponent == 0 { fraction } else { (1.0 + fraction) * 2f64.powi(exponent - 1) };
    if code < 8 { size } else { -size }
}

/// The weights of whole blocks.
pub fn dequantize(weight_type: WeightType, bytes: &[u8]) -> Vec<f64> {
    let blocks = bytes.chunks_exact(weight_type.block_bytes());
    blocks.flat_map(|block| (0..weight_type.block_weights()).map(move |at| weight(weight_type, block, at))).collect()
}

fn weight(weight_type: WeightType, block: &[u8], at: usize) -> f64 {
    let half = |byte: usize| f16::from_le_bytes([block[byte], block[byte + 1]]).to_f64();
    let bits = |byte: usize, shift: usize, count: usize| f64::from((block[byte] >> shift) & ((1 << count) - 1));
    // In blocks of 32, the low nibbles are the first 16 weights, and a little-endian word holds the fifth bits.
    let nibble = |start: usize| bits(start + at % 16, at / 16 * 4, 4);
    let fifth = |start: usize| 16.0 * bits(start + at / 8, at % 8, 1);
    // In Q4_K and Q5_K, each run of 32 bytes holds two sub-blocks of 32 weights.
    let k_nibble = |start: usize| bits(start + at / 64 * 32 + at % 32, at / 32 % 2 * 4, 4);
    let k_weight = |code: f64| {
        let sub = at / 32;
        let (scale, minimum) = match sub {
            0..4 => (bits(4 + sub, 0, 6), bits(8 + sub, 0, 6)),
            _ => (bits(8 + sub, 0, 4) + 16.0 * bits(sub, 6, 2), bits(8 + sub, 4, 4) + 16.0 * bits(4 + sub, 6, 2)),
        };
        half(0) * scale * code - half(2) * minimum
    };
    // In Q2_K and Q3_K, each run of 32 bytes holds 128 weights, and each 16 weights have a scale.
    let (k_pair, sixteen) = (|start: usize| bits(start + at / 128 * 32 + at % 32, at / 32 % 4 * 2, 2), at / 16);
    match weight_type {
        WeightType::F32 => f32::from_le_bytes([block[0], block[1], block[2], block[3]]).into(),
        WeightType::F16 => half(0),
        WeightType::BF16 => bf16::from_le_bytes([block[0], block[1]]).to_f64(),
        WeightType::Q4_0 => half(0) * (nibble(2) - 8.0),
        WeightType::Q4_1 => half(0) * nibble(4) + half(2),
        WeightType::Q5_0 => half(0) * (nibble(6) + fifth(2) - 16.0),
        WeightType::Q5_1 => half(0) * (nibble(8) + fifth(4)) + half(2),
        WeightType::Q8_0 => half(0) * f64::from(block[2 + at] as i8),
        WeightType::Q4_K => k_weight(k_nibble(16)),
        WeightType::Q5_K => k_weight(k_nibble(48) + 16.0 * bits(16 + at % 32, at / 32, 1)),
        WeightType::Q6_K => {
            let (side, within) = (at / 128, at % 128);
            let low = bits(side * 64 + within % 64, within / 64 * 4, 4);
            let high = bits(128 + side * 32 + within % 32, within / 32 * 2, 2);
            half(208) * f64::from(block[192 + at / 16] as i8) * (low + 16.0 * high - 32.0)
        }
        WeightType::Q2_K => half(80) * bits(sixteen, 0, 4) * k_pair(16) - half(82) * bits(sixteen, 4, 4),
        WeightType::Q3_K => {
            let scale = bits(96 + sixteen % 8, sixteen / 8 * 4, 4) + 16.0 * bits(104 + sixteen % 4, sixteen / 4 * 2, 2);
            half(108) * (scale - 32.0) * (k_pair(32) - 4.0 * (1.0 - bits(at % 32, at / 32, 1)))
        }
        WeightType::IQ4_NL => half(0) * IQ4_VALUES[nibble(2) as usize],
        WeightType::IQ4_XS => {
            let sub = at / 32;
            let scale = bits(4 + sub / 2, sub % 2 * 4, 4) + 16.0 * bits(2 + sub / 4, sub % 4 * 2, 2);
            half(0) * (scale - 32.0) * IQ4_VALUES[bits(8 + 16 * sub + at % 16, sixteen % 2 * 4, 4) as usize]
        }
        WeightType::MXFP4 => 2f64.powi(i32::from(block[0]) - 127) * e2m1(nibble(1) as usize),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The high bytes of the f16s 1 and 2, whose low bytes are zero.
    const ONE: u8 = 0x3C;
    const TWO: u8 = 0x40;

    /// Some weights of a block that is zero but for some bytes.
    fn weights<const N: usize>(weight_type: WeightType, bytes: &[(usize, u8)], picks: [usize; N]) -> [f64; N] {
        let mut block = vec![0; weight_type.block_bytes()];
        bytes.iter().for_each(|&(at, byte)| block[at] = byte);
        picks.map(|pick| dequantize(weight_type, &block)[pick])
    }

    #[test]
    fn blocks_of_32() {
        assert_eq!(weights(WeightType::Q4_0, &[(1, TWO), (3, 0xF9)], [0, 1, 17]), [-16.0, 2.0, 14.0]);
        assert_eq!(weights(WeightType::Q4_1, &[(1, TWO), (3, ONE), (5, 0xF9)], [0, 1, 17]), [1.0, 19.0, 31.0]);
        assert_eq!(weights(WeightType::Q5_0, &[(1, TWO), (4, 2), (7, 0xF9)], [0, 1, 17]), [-32.0, -14.0, 30.0]);
        assert_eq!(weights(WeightType::Q5_1, &[(1, TWO), (3, ONE), (4, 2), (9, 0xF9)], [1, 17]), [51.0, 31.0]);
        assert_eq!(weights(WeightType::Q8_0, &[(1, TWO), (2, 0x80), (33, 0x7F)], [0, 31]), [-256.0, 254.0]);
    }

    #[test]
    fn blocks_of_256() {
        // Sub-block 1 has scale 3 and minimum 5. Sub-block 5 has scale 16 + 2 and minimum 32 + 1.
        let scales = [(1, TWO), (3, ONE), (5, 0x43), (9, 0x85), (13, 0x12)];
        let q4_k = [&scales[..], &[(16, 0x70), (16 + 64, 0x20)]].concat();
        assert_eq!(weights(WeightType::Q4_K, &q4_k, [32, 33, 160]), [37.0, -5.0, 39.0]);
        let q5_k = [&scales[..], &[(16, 0b10), (48, 0x70), (48 + 64, 0x20)]].concat();
        assert_eq!(weights(WeightType::Q5_K, &q5_k, [32, 33, 160]), [133.0, -5.0, 39.0]);
        // Weight 225 has the code 48 + 5 and the scale -3.
        let q6_k = [(209, TWO), (192 + 14, 0xFD), (64 + 33, 0x50), (128 + 33, 0xC0)];
        assert_eq!(weights(WeightType::Q6_K, &q6_k, [0, 224, 225]), [0.0, 192.0, -126.0]);
    }
}
