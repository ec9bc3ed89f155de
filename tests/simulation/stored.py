def decision_of(stage):
    return stage.approval and stage.approval.decision
