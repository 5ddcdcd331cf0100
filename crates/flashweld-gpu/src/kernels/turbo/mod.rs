//! TurboQuant on a GPU: the rotation, the order of codes in a page, and the kernels that convert pages.

pub mod page;
pub mod recode;
pub mod rotation;
