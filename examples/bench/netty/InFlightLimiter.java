import io.netty.channel.ChannelDuplexHandler;
import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.ChannelPromise;

/** Stops reading under overload, since the executor's queue has no bound. Runs on the loop. */
final class InFlightLimiter extends ChannelDuplexHandler {
    private static final int MAX_IN_FLIGHT = 1024;
    private int inFlight;

    @Override
    public void channelRead(ChannelHandlerContext cx, Object line) {
        if (++inFlight == MAX_IN_FLIGHT) {
            updateAutoRead(cx);
        }
        cx.fireChannelRead(line);
    }

    @Override
    public void write(ChannelHandlerContext cx, Object line, ChannelPromise promise) {
        inFlight--;
        cx.write(line, promise);
    }

    @Override
    public void flush(ChannelHandlerContext cx) {
        cx.flush();
        updateAutoRead(cx);
    }

    @Override
    public void channelWritabilityChanged(ChannelHandlerContext cx) {
        updateAutoRead(cx);
    }

    private void updateAutoRead(ChannelHandlerContext cx) {
        cx.channel().config().setAutoRead(inFlight < MAX_IN_FLIGHT && cx.channel().isWritable());
    }
}
