//! Takes host data through a cache, and through the public ops that code a page.

use flashweld::{
    AttendViews, Buffer, CacheConfig, CacheStep, Device, Heads, KvCache, KvFormat, NO_PAGE, Recode, Recoding, Result,
    SequenceId, Side, Stream, Workspace,
};

pub const HEADS: Heads = Heads { query: 4, kv: 2, dim: 16 };

pub struct Rig {
    pub stream: Stream,
    pub cache: KvCache,
}

/// The queries, keys and values of all the rows of a step in one layer.
pub type Inputs = [Vec<f32>; 3];

impl Rig {
    pub fn new(config: CacheConfig) -> Self {
        let device = Device::cpu(1.try_into().ok()).unwrap();
        Self { stream: device.stream().unwrap(), cache: KvCache::new(&device, config).unwrap() }
    }

    pub fn upload(&self, values: &[f32]) -> Buffer<f32> {
        Buffer::from_slice(self.stream.device(), values).unwrap()
    }

    /// Appends to each layer in a step that has begun, and returns what it attends to.
    pub fn run(&mut self, step: CacheStep, layers: &[Inputs], sinks: &[f32]) -> Result<Vec<Vec<f32>>> {
        let (plan, sinks) = (self.cache.plan(step)?, self.upload(sinks));
        let mut workspace = Workspace::new(self.stream.device(), plan.workspace_bytes())?;
        let layer = |(layer, inputs): (usize, &Inputs)| {
            let [queries, keys, values] = inputs.each_ref().map(|floats| self.upload(floats));
            let mut output = self.upload(&vec![f32::NAN; queries.len()]);
            self.cache.append(&self.stream, &plan, layer, [keys.view(), values.view()])?;
            let sinks = step.sinks.then(|| sinks.view());
            let views = AttendViews { queries: queries.view(), sinks, output: output.view_mut() };
            self.cache.attend(&self.stream, &plan, layer, views, &mut workspace)?;
            self.stream.to_vec(output.view())
        };
        layers.iter().enumerate().map(layer).collect()
    }

    /// Gives a sequence pages for more tokens, and leaves them unwritten.
    pub fn lengthen(&mut self, sequence: SequenceId, tokens: usize) -> Result<()> {
        let step = CacheStep::new(1, tokens, self.cache.config().context);
        self.cache.begin(&self.stream, step, &[(sequence, tokens)])
    }

    /// What becomes of the 16-bit keys and values of a page when they are coded.
    pub fn round_trip(&self, format: KvFormat, exact: [Vec<u16>; 2], is_first: bool) -> [Vec<u16>; 2] {
        let (stream, device) = (&self.stream, self.stream.device());
        let mut exact = exact.map(|rows| Buffer::<u8>::from_slice(device, bytemuck::cast_slice(&rows)).unwrap());
        let mut coded = Side::BOTH.map(|side| Buffer::zeros(device, 2 * format.page_bytes(side, HEADS)).unwrap());
        let jobs = Buffer::from_slice(device, &[0, 0, if is_first { 1 } else { NO_PAGE }]).unwrap();
        let recode = |recoding, source: &[Buffer<u8>; 2], target: &mut [Buffer<u8>; 2]| {
            let plan = Recode { jobs: 1, heads: HEADS, format, recoding }.plan(device).unwrap();
            let (source, target) = (source.each_ref().map(Buffer::view), target.each_mut().map(Buffer::view_mut));
            plan.run(stream, jobs.view(), source, target).unwrap();
        };
        recode(Recoding::Encode, &exact, &mut coded);
        recode(Recoding::Decode, &coded, &mut exact);
        exact.map(|pool| stream.to_vec(pool.view().cast()).unwrap())
    }
}

#[track_caller]
pub fn assert_refused<T>(outcome: Result<T>, cause: &str) {
    let message = outcome.err().expect("it was not refused").to_string();
    assert!(message.contains(cause), "{message}");
}
