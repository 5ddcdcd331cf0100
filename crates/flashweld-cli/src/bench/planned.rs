//! A plan for any projection, and how projections are named.

use flashweld::{Device, Epilogue, GateUp, Matmul, MatmulKernel, MatrixShape, Plan, Projection, Qkv, Rounding};
use serde_json::json;

use super::{limits::Factors, meter::Work, unfused::UnfusedPlans};

/// A way to compute a projection.
pub struct Planned {
    pub projection: Projection,
    pub plans: Plans,
    /// Which kernel was chosen, and why.
    pub explanation: String,
    /// What is rounded in the product with each matrix.
    pub roundings: Vec<Rounding>,
    pub workspace_bytes: usize,
}

pub enum Plans {
    Matmul(Plan<Matmul>),
    GateUp(Plan<GateUp>),
    Qkv(Plan<Qkv>),
    Unfused(Box<UnfusedPlans>),
}

impl Planned {
    /// The one op that computes a projection, which has as many matrices as its epilogue needs.
    pub fn fused(device: &Device, projection: &Projection) -> flashweld::Result<Self> {
        let Projection { tokens, ref matrices, input, epilogue, kernel } = *projection;
        Ok(match epilogue {
            Epilogue::Store | Epilogue::Add => {
                let matmul =
                    Matmul { weights: matrices[0], tokens, input, residual: epilogue == Epilogue::Add, kernel };
                Self::of(matmul.plan(device)?, Plans::Matmul)
            }
            Epilogue::Gate(activation) => {
                let weights = [matrices[0], matrices[1]];
                Self::of(GateUp { weights, tokens, input, activation, kernel }.plan(device)?, Plans::GateUp)
            }
            Epilogue::Qkv(epilogue) => {
                let weights = [matrices[0], matrices[1], matrices[2]];
                Self::of(Qkv { weights, tokens, input, epilogue, kernel }.plan(device)?, Plans::Qkv)
            }
        })
    }

    fn of<D: Copy + Into<Projection>>(plan: Plan<D>, plans: fn(Plan<D>) -> Plans) -> Self {
        let projection: Projection = (*plan.descriptor()).into();
        Self {
            roundings: vec![plan.rounding(); projection.matrices.len()],
            explanation: plan.explain(),
            workspace_bytes: plan.workspace_bytes(),
            plans: plans(plan),
            projection,
        }
    }

    /// The same work as a chain of separate ops.
    pub fn unfused(device: &Device, projection: &Projection) -> flashweld::Result<Self> {
        let chain = UnfusedPlans::new(device, projection)?;
        Ok(Self {
            projection: projection.clone(),
            explanation: chain.matmuls[0].explain(),
            roundings: chain.matmuls.iter().map(Plan::rounding).collect(),
            workspace_bytes: chain.matmuls.iter().map(Plan::workspace_bytes).fold(0, usize::max),
            plans: Plans::Unfused(Box::new(chain)),
        })
    }

    pub fn work(&self) -> Work {
        let (projection, tokens) = (&self.projection, self.projection.tokens);
        let (rows, columns) = (projection.rows().iter().sum::<usize>(), projection.columns());
        Work {
            label: format!("{}, n={tokens}", label(projection)),
            fields: json!({
                "op": op_name(projection), "type": type_names(projection), "rows": rows, "columns": columns,
                "tokens": tokens, "kernel": self.explanation,
            }),
            bytes: file_bytes(projection),
            operations: 2 * rows * columns * tokens,
            factors: Factors::of_weights(projection.matrices[0].weight_type),
        }
    }
}

/// A layer's projection of `tokens` tokens, which are one sequence's.
pub fn variant(layer: &Projection, tokens: usize, kernel: MatmulKernel) -> Projection {
    let mut projection = Projection { tokens, kernel, ..layer.clone() };
    if let Epilogue::Qkv(epilogue) = &mut projection.epilogue {
        epilogue.sequence_tokens = tokens;
    }
    projection
}

/// The op, its types and its size.
pub fn label(projection: &Projection) -> String {
    let rows: usize = projection.rows().iter().sum();
    format!("{} {} {rows} × {}", op_name(projection), type_names(projection), projection.columns())
}

pub fn file_bytes(projection: &Projection) -> usize {
    projection.matrices.iter().map(MatrixShape::file_bytes).sum()
}

fn op_name(projection: &Projection) -> &'static str {
    match projection.epilogue {
        Epilogue::Store | Epilogue::Add => "matmul",
        Epilogue::Gate(_) => "gate-up",
        Epilogue::Qkv(_) => "qkv",
    }
}

fn type_names(projection: &Projection) -> String {
    let mut names: Vec<String> = projection.matrices.iter().map(|matrix| matrix.weight_type.to_string()).collect();
    names.dedup();
    names.join("+")
}
