use std::sync::Arc;

use bytemuck::Pod;
use flashweld_core::{
    backend::{Call, Kernel},
    op::Op,
    operand::{COUNTER_BYTES, Need, Operands, POOLS, Role},
};

use crate::{Buffer, Device, Error, MatmulKernel, Projection, Result, Rounding, Stream, View, ViewMut};

/// A descriptor `D` with its compiled kernel. It is immutable, and any number of threads and streams can run it.
#[derive(Clone)]
pub struct Plan<D> {
    descriptor: D,
    device: Device,
    name: &'static str,
    needs: Vec<Need>,
    kernel: Arc<dyn Kernel>,
    /// The kernel that a tuning store chose.
    winner: Option<MatmulKernel>,
}

/// The scratch memory of the calls on one stream. One workspace serves every plan that it is large enough for.
pub struct Workspace {
    scratch: Buffer<u8>,
    counters: Buffer<u8>,
}

impl Workspace {
    /// The size of the counters of [`Workspace::from_parts`].
    pub const COUNTER_BYTES: usize = COUNTER_BYTES;

    /// Allocates room for plans whose [`Plan::workspace_bytes`] is at most `bytes`.
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        Self::from_buffer(device, Buffer::zeros(device, bytes)?)
    }

    /// Uses `scratch`, whatever it holds.
    pub fn from_buffer(device: &Device, scratch: Buffer<u8>) -> Result<Self> {
        Ok(Self { scratch, counters: Buffer::zeros(device, COUNTER_BYTES)? })
    }

    /// Uses the caller's memory alone, so it can be made while another framework captures a CUDA graph. `scratch` may
    /// hold anything. Every call leaves `counters` as it found them, so they serve all the calls of one stream.
    ///
    /// # Safety
    /// `counters` are zeros when a call starts on the device, and no call on another stream uses them meanwhile.
    pub unsafe fn from_parts(scratch: Buffer<u8>, counters: Buffer<u8>) -> Result<Self> {
        let (expected, actual) = (COUNTER_BYTES, counters.len());
        if actual != expected {
            return Err(Error::Length { op: "workspace", operand: "counters", expected, actual });
        }
        Ok(Self { scratch, counters })
    }

    /// Divides the first `bytes` between the kernels of an op that has several, and what they hand to each other.
    pub(crate) fn divide(&mut self, op: &'static str, kernels: usize, bytes: usize) -> Result<(Self, ViewMut<'_, u8>)> {
        self.require(op, bytes)?;
        let inner = Self { scratch: self.scratch.alias(kernels), counters: self.counters.alias(COUNTER_BYTES) };
        Ok((inner, self.scratch.slice_mut(kernels..bytes)?))
    }

    fn require(&self, op: &'static str, expected: usize) -> Result<()> {
        let actual = self.scratch.len();
        if actual < expected {
            return Err(Error::Length { op, operand: Role::Scratch.name(), expected, actual });
        }
        Ok(())
    }
}

impl<D> Plan<D> {
    pub(crate) fn new(device: &Device, descriptor: D, op: &Op) -> Result<Self> {
        op.validate()?;
        let (name, needs) = (op.name(), op.needs());
        needs.iter().try_for_each(|need| need.check_limit(name))?;
        let (kernel, winner) = if let Op::Project(projection) = op
            && let Some(kernel) = device.winner(projection)
        {
            (device.backend.plan(&Op::Project(Projection { kernel, ..projection.clone() }))?, Some(kernel))
        } else {
            (device.backend.plan(op)?, None)
        };
        Ok(Self { descriptor, device: device.clone(), name, needs, kernel, winner })
    }

    /// What was planned.
    pub fn descriptor(&self) -> &D {
        &self.descriptor
    }

    /// Which kernel was chosen, and why.
    pub fn explain(&self) -> String {
        let tuned = self.winner.map(|winner| format!("; tuned: {winner} was the fastest on this device"));
        self.kernel.description() + &tuned.unwrap_or_default()
    }

    /// The kernel launches of one run.
    pub fn launches(&self) -> usize {
        self.kernel.launches()
    }

    /// What the kernel of a projection rounds before it multiplies. Other ops give [`Rounding::None`].
    pub fn rounding(&self) -> Rounding {
        self.kernel.rounding()
    }

    /// The size of the [`Workspace`] that a run needs.
    pub fn workspace_bytes(&self) -> usize {
        self.kernel.scratch_bytes()
    }

    /// Starts gathering the operands of a run.
    pub(crate) fn bind(&self) -> Binder<'_> {
        let call = Call { kernel: self.kernel.clone(), operands: Operands::default() };
        Binder { device: &self.device, op: self.name, needs: &self.needs, call }
    }
}

/// Checks each operand of a run as it is added.
pub(crate) struct Binder<'a> {
    device: &'a Device,
    op: &'static str,
    needs: &'a [Need],
    call: Call,
}

impl Binder<'_> {
    /// Adds an operand. Those that the op writes must come from a `ViewMut`, so that they overlap no other.
    pub fn add<T: Pod>(&mut self, role: Role, view: View<'_, T>) -> Result<&mut Self> {
        let need = self.needs.iter().find(|need| need.role == role);
        let need = need.ok_or_else(|| self.refuse(role, "was given, but the descriptor has no use for it".into()))?;
        self.place(role, view)?;
        need.check(self.op, &self.call.operands[role])?;
        Ok(self)
    }

    /// Adds an operand if there is one.
    pub fn add_some<T: Pod>(&mut self, role: Role, view: Option<View<'_, T>>) -> Result<&mut Self> {
        match view {
            Some(view) => self.add(role, view),
            None => Ok(self),
        }
    }

    /// An error about one operand.
    pub fn refuse(&self, role: Role, reason: String) -> Error {
        Error::Operand { op: self.op, operand: role.name(), reason }
    }

    /// Adds the workspace, and enqueues the call.
    pub fn run_with(&mut self, stream: &Stream, workspace: &mut Workspace) -> Result<()> {
        workspace.require(self.op, self.call.kernel.scratch_bytes())?;
        self.place(Role::Scratch, workspace.scratch.view())?;
        self.place(Role::Counters, workspace.counters.view())?;
        self.run(stream)
    }

    /// Enqueues a call of an op that has no workspace.
    pub fn run(&mut self, stream: &Stream) -> Result<()> {
        self.device.require_own(stream.device(), self.op, "stream")?;
        let operands = &self.call.operands;
        if let Some(need) = self.needs.iter().find(|need| operands.get(need.role).is_none()) {
            return Err(self.refuse(need.role, "is missing, and the descriptor needs it".into()));
        }
        for roles in POOLS {
            let pages = |role| self.needs.iter().find(|need| need.role == role)?.pages(&operands[role]);
            if let [Some(keys), Some(values)] = roles.map(pages)
                && keys != values
            {
                return Err(self.refuse(roles[1], format!("has {values} pages, but `{}` has {keys}", roles[0].name())));
            }
        }
        // SAFETY: every need is met by an aligned span of this device, and written operands were borrowed mutably.
        unsafe { stream.submit(std::slice::from_ref(&self.call)) }
    }

    fn place<T: Pod>(&mut self, role: Role, view: View<'_, T>) -> Result<()> {
        let span = view.span_on(self.device, self.op, role.name())?;
        let (address, alignment) = (span.address(), self.device.info().alignment);
        if !address.is_multiple_of(alignment as u64) {
            return Err(self.refuse(role, format!("starts at {address:#x}, which is no multiple of {alignment} bytes")));
        }
        self.call.operands.set(role, span);
        Ok(())
    }
}
