/// What a kernel may assume of its GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Target {
    /// The lanes that can surely exchange values: the smallest plane size, but at most 32. It is at least 4.
    pub plane: usize,
    /// The multiprocessors.
    pub processors: usize,
    /// The shared memory that one cube can have.
    pub shared_bytes: usize,
    /// The units that one cube can have.
    pub max_units: usize,
    /// On CUDA, the compute capability times ten.
    pub cuda: Option<u32>,
}

impl Target {
    /// Whether there is `mma.sync` for f16 at 16 × 8 × 16.
    pub fn has_mma(&self) -> bool {
        self.cuda >= Some(80)
    }

    /// Whether there are bulk copies and programmatic dependent launch, which came with Hopper.
    pub fn has_hopper_pipeline(&self) -> bool {
        self.cuda >= Some(90)
    }

    /// Whether one cube can safely read what another wrote in the same launch.
    pub fn has_device_fence(&self) -> bool {
        self.cuda.is_some()
    }

    /// The units of a cube that has a whole row to itself.
    pub fn row_units(&self) -> usize {
        self.max_units.min(self.plane * 32)
    }
}
