//! `logits MODEL ID...` writes the logits after each token to stdout, as little-endian f32. The first half of the tokens
//! is a prompt, and the others are decode steps. `bench/architectures.py` compares them with those of transformers.

use std::{env, error::Error, io::Write};

use flashweld::Device;
use flashweld_llm::{Checkpoint, Model, Options, Session};

fn main() -> Result<(), Box<dyn Error>> {
    let path = env::args().nth(1).ok_or("usage: logits MODEL ID...")?;
    let ids = env::args().skip(2).map(|id| id.parse()).collect::<Result<Vec<u32>, _>>()?;
    let model = Model::load(&Device::auto(None)?.device, &Checkpoint::open(path.as_ref())?, None, &mut |_| {})?;

    let (mut session, mut logits) = (Session::new(&model, &Options::default())?, Vec::<f32>::new());
    let (sequence, (prompt, steps)) = (session.open(0)?, ids.split_at(ids.len() / 2));
    session.score(sequence, prompt, |_, row| logits.extend(row))?;
    for &id in steps {
        logits.extend(session.score_step(&[(sequence, id)])?);
    }
    Ok(std::io::stdout().write_all(&Vec::from_iter(logits.into_iter().flat_map(f32::to_le_bytes)))?)
}
