// The kinds of event worth finding. The slider has a tick for each, and the timeline can be narrowed to one.

/** A turn or a branch that failed, a failure transition, or a delivery that was given up. */
const isFailure = (e) => e.error && (e.status === "failed" || e.chart === "workflow" || e.type === "DeliveryEnded");

/** From least to most urgent, as a later tick covers an earlier one. A tick is its colour, height and width. */
export const KINDS = {
  Tools: { tick: ["--tool", 0.5, 2], has: (e) => e.type === "ToolFinished" || e.type === "BranchFinished" },
  Messages: { tick: ["--accent", 0.5, 2], has: (e) => e.type === "MessageAccepted" },
  Retries: { tick: ["--warn", 0.3, 2], has: (e) => e.retry_in != null || e.fallback || e.type === "DeliveryFailed" },
  Moves: { tick: ["--flow", 0.7, 2], has: (e) => e.chart === "workflow" },
  Approvals: { tick: ["--warn", 0.7, 2], has: (e) => e.type === "ApprovalRequested" },
  "Tool errors": { tick: ["--bad", 0.3, 2], has: (e) => e.result?.is_error },
  Failures: { tick: ["--bad", 1, 4], has: isFailure },
};
