package perdure

import (
	"context"
	"strings"

	pb "perdure/perdurev1"
)

// RunView is all that can be seen of a run, with its secrets masked.
type RunView struct {
	*pb.RunSummary

	// ValuesJSON is the context, by key.
	ValuesJSON map[string]string

	// Stages are in order of creation, and complete: View has read the parts that the server omitted.
	Stages []*pb.StageView

	// UnreadSignals are the oldest 100 signals that no waiting stage has received.
	UnreadSignals []*pb.SignalView
}

// Stage returns the stage with this name, or nil.
func (v *RunView) Stage(name string) *pb.StageView {
	for _, stage := range v.Stages {
		if stage.Name == name {
			return stage
		}
	}

	return nil
}

// View reads the whole run. A large run takes several calls, and may change between them.
func (r *Run) View(ctx context.Context) (*RunView, error) {
	var view *RunView

	for request := (&pb.GetRunRequest{RunId: r.ID}); view == nil || request.PageToken != ""; {
		page, err := send(ctx, r.client, r.client.service.GetRun, request)
		if err != nil {
			return nil, err
		}

		if view == nil {
			view = &RunView{RunSummary: page.Run, ValuesJSON: page.ValuesJson, UnreadSignals: page.UnreadSignals}
		}

		view.Stages = append(view.Stages, page.Stages...)
		request.PageToken = page.NextPageToken
	}

	for _, stage := range view.Stages {
		for _, part := range stage.Omitted {
			if err := r.readPart(ctx, stage, part); err != nil {
				return nil, err
			}
		}
		stage.Omitted = nil
	}

	return view, nil
}

func (r *Run) readPart(ctx context.Context, stage *pb.StageView, part pb.StagePart) error {
	request := &pb.ReadStageRequest{RunId: r.ID, Position: stage.Position, Part: part}

	var text strings.Builder

	for more := true; more; more = request.PageToken != "" {
		page, err := send(ctx, r.client, r.client.service.ReadStage, request)
		if err != nil {
			return err
		}

		text.WriteString(page.Text)
		stage.Attempts = append(stage.Attempts, page.Attempts...)
		request.PageToken = page.NextPageToken
	}

	switch part {
	case pb.StagePart_STAGE_PART_INPUT:
		stage.InputJson = text.String()
	case pb.StagePart_STAGE_PART_OUTPUT:
		stage.OutputJson = text.String()
	case pb.StagePart_STAGE_PART_PROGRESS:
		stage.ProgressJson = text.String()
	}

	return nil
}
