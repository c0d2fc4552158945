import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.ChannelInboundHandlerAdapter;

/** Returns each line, with one flush for each batch of reads. */
final class Echo extends ChannelInboundHandlerAdapter {
    @Override
    public void channelRead(ChannelHandlerContext cx, Object line) {
        cx.write(line, cx.voidPromise());
    }

    @Override
    public void channelReadComplete(ChannelHandlerContext cx) {
        cx.flush();
    }

    @Override
    public void channelWritabilityChanged(ChannelHandlerContext cx) {
        cx.channel().config().setAutoRead(cx.channel().isWritable());
    }

    @Override
    public void exceptionCaught(ChannelHandlerContext cx, Throwable cause) {
        cx.close();
    }
}
