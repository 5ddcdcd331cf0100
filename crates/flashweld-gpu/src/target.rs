use std::ops::Range;

/// The shared memory that CUDA keeps for itself in each cube.
const DRIVER_SHARED_BYTES: usize = 1024;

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
    /// On Vulkan and Metal, the matrices that a plane multiplies together.
    pub cooperative: Option<Cooperative>,
    /// The most bytes in one buffer.
    pub buffer_bytes: usize,
}

/// Cooperative matrices, which Metal calls SIMD-group matrices: f16 operands with f32 sums.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Cooperative {
    /// The rows of a fragment of sums: 8 or 16.
    pub rows: usize,
    /// Its columns: 8 or 16.
    pub columns: usize,
    /// The depth of one product: 8 or 16.
    pub depth: usize,
    /// The largest plane that a kernel may be run with.
    pub plane: usize,
    /// Whether the operands may be bf16 too.
    pub bf16: bool,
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

    /// Whether there is `wgmma`, which only Hopper has.
    pub fn has_wgmma(&self) -> bool {
        self.cuda == Some(90)
    }

    /// Whether one cube can safely read what another wrote in the same launch.
    pub fn has_device_fence(&self) -> bool {
        self.cuda.is_some()
    }

    /// The shared memory of a cube that takes one of a multiprocessor's two *slots*.
    ///
    /// With dependent launch, a kernel's cubes are placed wherever there is room, as earlier ones end. If two cubes of
    /// one kernel land together they take twice as long, and so do the two that replace them, from then on. So every
    /// kernel of a layer has a cube for each multiprocessor, and takes between a third and a half of it: the end of
    /// one cube then makes room for exactly one more.
    pub fn slot_bytes(&self) -> Range<usize> {
        if !self.has_hopper_pipeline() {
            return 0..self.shared_bytes;
        }
        let whole = self.shared_bytes + DRIVER_SHARED_BYTES;
        whole / 3..whole / 2 - DRIVER_SHARED_BYTES
    }

    /// The grid of a kernel that takes a slot, and has work for `cubes`.
    pub fn grid(&self, cubes: usize) -> usize {
        if self.has_hopper_pipeline() { cubes.max(self.processors) } else { cubes }
    }

    /// The units of a cube that has a whole row to itself.
    pub fn row_units(&self) -> usize {
        self.max_units.min(self.plane * 32)
    }
}
