import io.netty.buffer.ByteBuf;
import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.SimpleChannelInboundHandler;
import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;

/** Each line to every client. A plain list, because a ChannelGroup makes a future for each write. */
final class Chat extends SimpleChannelInboundHandler<ByteBuf> {
    private static final List<ChannelHandlerContext> MEMBERS = new CopyOnWriteArrayList<>();

    @Override
    public void channelActive(ChannelHandlerContext cx) {
        MEMBERS.add(cx);
    }

    @Override
    public void channelInactive(ChannelHandlerContext cx) {
        MEMBERS.remove(cx);
    }

    @Override
    protected void channelRead0(ChannelHandlerContext cx, ByteBuf line) {
        for (var member : MEMBERS) {
            member.write(line.retainedDuplicate(), member.voidPromise());
        }
    }

    @Override
    public void channelReadComplete(ChannelHandlerContext cx) {
        for (var member : MEMBERS) {
            member.flush();
        }
    }

    /** A member that falls behind the high water mark is closed. */
    @Override
    public void channelWritabilityChanged(ChannelHandlerContext cx) {
        if (!cx.channel().isWritable()) {
            cx.close();
        }
    }

    @Override
    public void exceptionCaught(ChannelHandlerContext cx, Throwable cause) {
        cx.close();
    }
}
