//! Tiny random models, written as GGUF and safetensors, and a plain forward pass to compare the engine with.
#![allow(dead_code, reason = "each test binary uses a part")]

pub mod gguf;
pub mod reference;
pub mod vocabulary;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use flashweld::{Device, Heads, Matrix, MatrixShape, WeightType, bf16, f16};
use flashweld_llm::{Checkpoint, Model, quantize, to_floats};
use gguf::Gguf;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use serde_json::{Map, Value, json};

pub const EPSILON: f32 = 1e-5;
pub const ROPE_BASE: f32 = 10_000.0;
/// The base and the window of Gemma's sliding layers.
pub const LOCAL_ROPE_BASE: f32 = 300.0;
pub const LOCAL_WINDOW: u32 = 24;
pub const CONTEXT: u32 = 1024;

#[derive(Clone)]
pub struct Tensor {
    /// Outermost first.
    pub dimensions: Vec<usize>,
    pub weight_type: WeightType,
    pub bytes: Vec<u8>,
}

impl Tensor {
    pub fn new(weight_type: WeightType, dimensions: &[usize], floats: &[f32]) -> Self {
        let bytes = floats.iter().flat_map(|float| float.to_le_bytes()).collect();
        let exact = Self { dimensions: dimensions.into(), weight_type: WeightType::F32, bytes };
        let bytes = match weight_type {
            WeightType::F32 => return exact,
            WeightType::F16 => floats.iter().flat_map(|&float| f16::from_f32(float).to_le_bytes()).collect(),
            WeightType::BF16 => floats.iter().flat_map(|&float| bf16::from_f32(float).to_le_bytes()).collect(),
            _ => quantize(exact.matrix(), weight_type).unwrap(),
        };
        Self { weight_type, bytes, ..exact }
    }

    pub fn matrix(&self) -> Matrix<'_> {
        let (columns, rows) = self.dimensions.split_last().unwrap();
        Matrix::new(MatrixShape::new(self.weight_type, rows.iter().product(), *columns), &self.bytes).unwrap()
    }

    pub fn floats(&self) -> Vec<f32> {
        to_floats(self.matrix()).unwrap()
    }
}

#[derive(Clone, Copy)]
pub struct Shape {
    pub architecture: &'static str,
    pub layers: usize,
    pub hidden: usize,
    pub feed_forward: usize,
    pub heads: Heads,
    pub tied: bool,
}

pub const LLAMA: Shape = Shape {
    architecture: "llama",
    layers: 2,
    hidden: 64,
    feed_forward: 96,
    heads: Heads { query: 4, kv: 2, dim: 16 },
    tied: false,
};
pub const QWEN2: Shape = Shape { architecture: "qwen2", heads: Heads { query: 6, kv: 2, dim: 16 }, ..LLAMA };
pub const QWEN3: Shape = Shape { architecture: "qwen3", heads: Heads { query: 4, kv: 2, dim: 128 }, ..LLAMA };
/// Its sixth layer sees all the keys.
pub const GEMMA3: Shape =
    Shape { architecture: "gemma3", layers: 7, heads: Heads { query: 2, kv: 1, dim: 256 }, tied: true, ..LLAMA };

impl Shape {
    pub fn is_gemma(&self) -> bool {
        self.architecture == "gemma3"
    }
}

/// A model whose tensors have GGUF's names, and rows in the order of transformers.
#[derive(Clone)]
pub struct Tiny {
    pub shape: Shape,
    pub tensors: BTreeMap<String, Tensor>,
}

impl Tiny {
    pub fn floats(shape: Shape) -> Self {
        Self::new(shape, |_| WeightType::F32)
    }

    /// Each matrix gets the type that `type_of` gives its name.
    pub fn new(shape: Shape, type_of: impl Fn(&str) -> WeightType) -> Self {
        let (Shape { hidden, feed_forward, .. }, [queries, keys, _]) = (shape, shape.heads.widths());
        let mut wanted = vec![("token_embd.weight".to_owned(), vec![vocabulary::SIZE, hidden])];
        wanted.push(("output_norm.weight".into(), vec![hidden]));
        wanted.extend((!shape.tied).then(|| ("output.weight".into(), vec![vocabulary::SIZE, hidden])));
        for layer in 0..shape.layers {
            let mut add =
                |name: &str, dimensions: &[usize]| wanted.push((format!("blk.{layer}.{name}"), dimensions.into()));
            for (name, rows) in [("attn_q", queries), ("attn_k", keys), ("attn_v", keys)] {
                add(&format!("{name}.weight"), &[rows, hidden]);
                if shape.architecture == "qwen2" {
                    add(&format!("{name}.bias"), &[rows]);
                }
            }
            if matches!(shape.architecture, "qwen3" | "gemma3") {
                add("attn_q_norm.weight", &[shape.heads.dim]);
                add("attn_k_norm.weight", &[shape.heads.dim]);
            }
            if shape.is_gemma() {
                add("post_attention_norm.weight", &[hidden]);
                add("post_ffw_norm.weight", &[hidden]);
            }
            add("attn_norm.weight", &[hidden]);
            add("ffn_norm.weight", &[hidden]);
            add("attn_output.weight", &[hidden, queries]);
            add("ffn_gate.weight", &[feed_forward, hidden]);
            add("ffn_up.weight", &[feed_forward, hidden]);
            add("ffn_down.weight", &[hidden, feed_forward]);
        }

        let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
        let fill = |(name, dimensions): (String, Vec<usize>)| {
            let (weight_type, range) = match dimensions[..] {
                [_, columns] => (type_of(&name), -2.0 / (columns as f32).sqrt()..2.0 / (columns as f32).sqrt()),
                _ if name.ends_with("bias") => (WeightType::F32, -0.5..0.5),
                _ => (WeightType::F32, 0.5..1.5),
            };
            let floats: Vec<f32> =
                (0..dimensions.iter().product()).map(|_| random.random_range(range.clone())).collect();
            (name, Tensor::new(weight_type, &dimensions, &floats))
        };
        Self { shape, tensors: wanted.into_iter().map(fill).collect() }
    }

    /// The file that llama.cpp's converter would write.
    pub fn gguf(&self) -> Gguf {
        let Shape { architecture, layers, hidden, feed_forward, heads, .. } = self.shape;
        let mut file = vocabulary::gguf("gpt-2");
        file.set("general.architecture", architecture);
        for (key, count) in [
            ("block_count", layers),
            ("context_length", CONTEXT as usize),
            ("embedding_length", hidden),
            ("feed_forward_length", feed_forward),
            ("attention.head_count", heads.query),
            ("attention.head_count_kv", heads.kv),
            ("attention.key_length", heads.dim),
        ] {
            file.set(&format!("{architecture}.{key}"), count as u32);
        }
        file.set(&format!("{architecture}.attention.layer_norm_rms_epsilon"), EPSILON);
        file.set(&format!("{architecture}.rope.freq_base"), ROPE_BASE);
        if self.shape.is_gemma() {
            file.set("gemma3.rope.freq_base_swa", LOCAL_ROPE_BASE).set("gemma3.attention.sliding_window", LOCAL_WINDOW);
        }
        file.tensors = self.tensors.clone();

        // For llama it interleaves the two halves of each head of Q and K.
        let is_rotated = |name: &str| architecture == "llama" && (name.contains("attn_q") || name.contains("attn_k"));
        for (_, tensor) in file.tensors.iter_mut().filter(|(name, _)| is_rotated(name)) {
            let source = |row: usize| row - row % heads.dim + row % heads.dim / 2 + row % 2 * heads.dim / 2;
            tensor.bytes =
                (0..tensor.dimensions[0]).flat_map(|row| tensor.matrix().row(source(row))).copied().collect();
        }
        file
    }

    pub fn config_json(&self) -> Value {
        let Shape { architecture, layers, hidden, feed_forward, heads, tied } = self.shape;
        let mut config = json!({
            "model_type": architecture, "num_hidden_layers": layers, "hidden_size": hidden,
            "intermediate_size": feed_forward, "num_attention_heads": heads.query, "num_key_value_heads": heads.kv,
            "head_dim": heads.dim, "vocab_size": vocabulary::SIZE, "max_position_embeddings": CONTEXT,
            "rms_norm_eps": EPSILON, "rope_theta": ROPE_BASE, "rope_scaling": null, "tie_word_embeddings": tied,
        });
        if self.shape.is_gemma() {
            config["model_type"] = "gemma3_text".into();
            config["rope_local_base_freq"] = LOCAL_ROPE_BASE.into();
            config["sliding_window"] = LOCAL_WINDOW.into();
        }
        config
    }

    /// Saves the model as transformers would, with `changes` made to `config.json`.
    pub fn save_folder(&self, folder: &Path, shards: usize, changes: Value) -> PathBuf {
        self.save_renamed(folder, shards, changes, |name| name)
    }

    /// The same, with each tensor's name passed through `rename`.
    pub fn save_renamed(
        &self,
        folder: &Path,
        shards: usize,
        changes: Value,
        rename: impl Fn(String) -> String,
    ) -> PathBuf {
        fs::create_dir_all(folder).unwrap();
        let mut config = self.config_json();
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        fs::write(folder.join("config.json"), config.to_string()).unwrap();
        vocabulary::save_json(folder);

        let mut index = Map::new();
        for shard in 0..shards {
            let suffix = if shards == 1 { String::new() } else { format!("-{:05}-of-{shards:05}", shard + 1) };
            let file_name = format!("model{suffix}.safetensors");
            let (mut header, mut data) = (Map::new(), Vec::new());
            for (name, tensor) in self.tensors.iter().skip(shard).step_by(shards) {
                let mut tensor = tensor.clone();
                if self.shape.is_gemma() && name.ends_with("norm.weight") {
                    let centred = Vec::from_iter(tensor.floats().iter().map(|weight| weight - 1.0));
                    tensor = Tensor::new(tensor.weight_type, &tensor.dimensions, &centred);
                }
                let name = rename(transformers_name(name, self.shape));
                let (dtype, offsets) = (tensor.weight_type.to_string(), [data.len(), data.len() + tensor.bytes.len()]);
                let entry = json!({ "dtype": dtype, "shape": tensor.dimensions, "data_offsets": offsets });
                header.insert(name.clone(), entry);
                index.insert(name, file_name.as_str().into());
                data.extend(&tensor.bytes);
            }
            let header = Value::from(header).to_string().into_bytes();
            fs::write(folder.join(file_name), [(header.len() as u64).to_le_bytes().into(), header, data].concat())
                .unwrap();
        }
        if shards > 1 {
            fs::write(folder.join("model.safetensors.index.json"), json!({ "weight_map": index }).to_string()).unwrap();
        }
        folder.into()
    }

    /// Loads the model by way of a GGUF file.
    pub fn load(&self, device: &Device) -> Model {
        let folder = tempfile::tempdir().unwrap();
        load(device, &self.gguf().save(&folder.path().join("tiny.gguf")))
    }

    /// The same weights as F32, which multiply float activations.
    pub fn load_dequantized(&self, device: &Device) -> Model {
        let folder = tempfile::tempdir().unwrap();
        let checkpoint = Checkpoint::open(&self.gguf().save(&folder.path().join("tiny.gguf"))).unwrap();
        Model::load_dequantized(device, &checkpoint, None, &mut |_| {}).unwrap()
    }
}

fn transformers_name(gguf_name: &str, shape: Shape) -> String {
    let (stem, kind) = gguf_name.rsplit_once('.').unwrap();
    let translate = |word| match word {
        "token_embd" => "model.embed_tokens",
        "output_norm" => "model.norm",
        "output" => "lm_head",
        "blk" => "model.layers",
        "attn_norm" => "input_layernorm",
        "ffn_norm" if shape.is_gemma() => "pre_feedforward_layernorm",
        "ffn_norm" | "post_attention_norm" => "post_attention_layernorm",
        "post_ffw_norm" => "post_feedforward_layernorm",
        "attn_q_norm" => "self_attn.q_norm",
        "attn_k_norm" => "self_attn.k_norm",
        "attn_q" => "self_attn.q_proj",
        "attn_k" => "self_attn.k_proj",
        "attn_v" => "self_attn.v_proj",
        "attn_output" => "self_attn.o_proj",
        "ffn_gate" => "mlp.gate_proj",
        "ffn_up" => "mlp.up_proj",
        "ffn_down" => "mlp.down_proj",
        layer => layer,
    };
    stem.split('.').map(translate).chain([kind]).collect::<Vec<_>>().join(".")
}

pub fn cpu() -> Device {
    Device::cpu(2.try_into().ok()).unwrap()
}

pub fn load(device: &Device, path: &Path) -> Model {
    Model::load(device, &Checkpoint::open(path).unwrap(), None, &mut |_| {}).unwrap()
}

pub fn random_tokens(seed: u64, len: usize) -> Vec<u32> {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
    (0..len).map(|_| random.random_range(0..vocabulary::SIZE as u32)).collect()
}

/// Asserts that a call failed with a message that has `cause` in it.
#[track_caller]
pub fn assert_refused<T>(result: flashweld_llm::Result<T>, cause: &str) {
    let message = result.err().unwrap_or_else(|| panic!("expected a refusal that names {cause:?}")).to_string();
    assert!(message.contains(cause), "{message:?} does not name {cause:?}");
}
